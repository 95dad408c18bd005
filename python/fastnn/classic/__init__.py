"""Historical models with their own learning rules, and gradient-free or restarted training."""
