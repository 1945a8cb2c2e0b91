"""Local and remote paths, atomic writes, checksums, and files from the Hugging Face hub."""
