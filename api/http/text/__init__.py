"""Between text and tokens: chat templates, grammars, detokenizing and tool calls."""
