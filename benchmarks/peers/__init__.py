"""The programs that meshlm is compared with. Each runs in a process of its own."""
