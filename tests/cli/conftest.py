# The tests run or import these themselves.
collect_ignore = ["broken_layers.py", "stand_in_launcher.py"]
