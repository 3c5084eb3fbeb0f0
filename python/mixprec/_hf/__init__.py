"""Everything that knows transformers, peft or accelerate. Importing it imports none of them."""
