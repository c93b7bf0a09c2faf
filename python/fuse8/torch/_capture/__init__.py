"""Fuses blocks by what they compute: TorchDynamo captures one, and parts of its graph become chains."""
