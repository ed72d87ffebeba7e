"""OpenAI's request and response formats, and their translation to generations."""
