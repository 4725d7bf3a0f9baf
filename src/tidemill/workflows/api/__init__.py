"""The OpenAI-compatible endpoint through which an agent reaches the policy."""
