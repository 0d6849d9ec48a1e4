"""Delphi Agent: a multi-tenant server for LLM agents."""
