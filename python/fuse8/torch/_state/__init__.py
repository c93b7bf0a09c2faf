"""All that outlives a call. The chain checks each scale and kept weight, so none makes a result wrong."""
