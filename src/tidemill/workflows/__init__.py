"""Workflows, which make a task's rollouts: one turn, a conversation with an environment or tools, or an agent."""
