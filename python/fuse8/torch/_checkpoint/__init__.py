"""What users store: delayed scaling's entries in a state_dict, and the names that older pickles use."""
