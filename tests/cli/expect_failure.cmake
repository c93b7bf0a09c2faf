# Passes when PROGRAM, run with ARGUMENTS, both exits with an error and prints MESSAGE.
# CTest's own properties can demand one or the other.
separate_arguments(arguments UNIX_COMMAND "${ARGUMENTS}")
execute_process(COMMAND "${PROGRAM}" ${arguments} RESULT_VARIABLE status OUTPUT_VARIABLE text ERROR_VARIABLE text)
if(NOT status MATCHES "^[1-9][0-9]*$" OR NOT text MATCHES "${MESSAGE}")
  message(FATAL_ERROR "Expected an error that says '${MESSAGE}', but the status is ${status} after:\n${text}")
endif()
