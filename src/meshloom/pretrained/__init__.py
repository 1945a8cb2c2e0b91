"""Model folders in and out: config.json and safetensors, here or on the hub."""
