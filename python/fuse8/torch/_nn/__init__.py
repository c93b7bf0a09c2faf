"""The modules. Each names its steps."""
