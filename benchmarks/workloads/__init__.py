"""What is measured. A workload is a function of the options and a report."""
