"""Figures of merit. Test labels reach nothing else."""
