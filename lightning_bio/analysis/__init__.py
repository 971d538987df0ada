"""Results tables, paired statistics, figures and pages. Nothing here imports torch or Lightning."""
