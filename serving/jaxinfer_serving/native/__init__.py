"""SGLang's and llama.cpp's own routes. Each request becomes a `CompletionRequest`; see docs/native.md."""
