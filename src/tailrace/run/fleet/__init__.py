"""The workers as processes: placing, starting, watching and replacing them."""
