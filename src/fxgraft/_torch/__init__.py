"""Every private torch name that fxgraft uses, and every difference between torch versions."""
