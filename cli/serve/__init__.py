"""`longdraft serve`: HTTP in the dialects of OpenAI, Anthropic and llama.cpp, over the scheduler."""
