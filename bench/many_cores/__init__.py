"""How a step on the CPU scales with the cores: measured as far as this machine goes, and modelled beyond."""
