"""Small services that every layer may use, and that know nothing of models."""
