"""Text and pictures as the arrays that a published model expects, prepared as transformers prepares them."""
