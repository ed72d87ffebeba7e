"""The APIs that agents use, Anthropic's Messages and OpenAI's Responses, translated to a chat."""
