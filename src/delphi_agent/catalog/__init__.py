"""Skills, prompt templates and resources, read from the operator's folders."""
