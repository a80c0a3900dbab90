"""Weights from Hugging Face and Mesh TensorFlow, and back to Hugging Face."""

from meshlm.pretrained.architecture import Architecture, Pretrained
from meshlm.pretrained.export import Export
from meshlm.pretrained.hugging_face import open_hugging_face
from meshlm.pretrained.mesh_tensorflow import open_mesh_tensorflow

__all__ = ["Architecture", "Export", "Pretrained", "open_hugging_face", "open_mesh_tensorflow"]
