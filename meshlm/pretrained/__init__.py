"""Weights from Hugging Face and Mesh TensorFlow, and back to Hugging Face."""
