"""Reads safetensors weights saved by timm and Hugging Face's transformers. Each model family has its own module."""
