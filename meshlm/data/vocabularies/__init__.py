"""From text to ids and back, and learning how."""
