"""The private torch names that capturing a call needs, by subject. See `ir/_torch.py` for how they are looked up."""
