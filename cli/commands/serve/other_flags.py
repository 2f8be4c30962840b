"""The flags of llama-server and of `vllm serve` that the server does not act on, and what happens when one is given."""

from longdraft.cli.flags.other_flags import OtherFlag, each_flag

_ONE_WAY = "longdraft splits a model by layer; use -dev and -ts"

# fmt: off
SERVER_FLAGS = [
    *each_flag("obeyed", "it is how the server always works",
               "-cb --cont-batching", "-kvu --kv-unified", "--metrics", "--props", "--no-webui --no-ui",
               "--models-autoload",
               "--cache-prompt", "--prefill-assistant", "--enable-prefix-caching", "--enable-chunked-prefill",
               "--enable-auto-tool-choice",
               "--disable-log-requests --no-enable-log-requests", "--enable-prompt-tokens-details",
               "--language-model-only"),
    *each_flag("noted", "batching and the prefix cache never change the text, so they are always on",
               "-nocb --no-cont-batching", "-no-kvu --no-kv-unified", "--no-cache-prompt", "--no-enable-prefix-caching",
               "--no-enable-chunked-prefill"),
    *each_flag("noted", "the cache and its snapshots are managed by the scheduler",
               "--cache-reuse =", "-ctxcp --ctx-checkpoints --swa-checkpoints =", "-cms --checkpoint-min-step =",
               "--swa-full", "-sps --slot-prompt-similarity =", "--slot-save-path =", "-dt --defrag-thold =",
               "--cache-idle-slots", "--no-cache-idle-slots", "--block-size =", "--swap-space =",
               "--mamba-cache-mode ="),
    *each_flag("noted", "only text models are loaded", "--limit-mm-per-prompt ="),
    *each_flag("noted", "there is no web interface", "--webui --ui", "--path ="),
    *each_flag("noted", "a request has no time limit", "-to --timeout =", "--threads-http ="),
    *each_flag("noted", "the log is one line on stderr for each request",
               "--log-file =", "--log-prefix", "--log-timestamps", "-lv --verbosity --log-verbosity =",
               "--enable-log-requests", "--uvicorn-log-level =", "--disable-log-stats"),
    *each_flag("noted", "the reply format follows from the chat template",
               "--tool-call-parser =", "--reasoning-parser =", "--enable-reasoning"),
    *each_flag("noted", "--fit-target sets the memory that is left free", "--gpu-memory-utilization ="),
    *each_flag("noted", "-ub sets the prompt tokens in a step", "--max-num-batched-tokens ="),
    *each_flag("noted", "the GGUF file decides this",
               "--dtype =", "-q --quantization =", "--tokenizer =", "--tokenizer-mode =", "--load-format =",
               "--trust-remote-code", "--generation-config ="),
    *each_flag("noted", "longdraft has its own kernels and scheduler",
               "--attention-backend =", "--compilation-config =", "--async-scheduling", "--no-async-scheduling",
               "--enable-expert-parallel"),
    *each_flag("refused", "the server only generates text",
               "--embedding --embeddings", "--rerank --reranking", "--pooling ="),
    *each_flag("refused", "a request cannot choose an adapter; --lora applies one to all",
               "--enable-lora", "--lora-modules ="),
    *each_flag("refused", "presets come from the configuration file", "--models-preset ="),
    *each_flag("refused", "a request always loads the model that it names", "--no-models-autoload"),
    *each_flag("refused", "put a proxy in front of the server for TLS and path prefixes",
               "--ssl-key-file --ssl-keyfile =", "--ssl-cert-file --ssl-certfile =", "--api-prefix --root-path ="),
    *each_flag("refused", "an assistant's last message is always continued", "--no-prefill-assistant"),
    *each_flag("refused", "use --chat-template-kwargs", "--default-chat-template-kwargs ="),
    *each_flag("refused", "use --temp and the other sampling flags", "--override-generation-config ="),
    *each_flag("refused", "use --override-kv", "--hf-overrides ="),
    *each_flag("refused", "use --cors-origins", "--allowed-origins ="),
    *(OtherFlag(spelled, "refused", _ONE_WAY, lambda value: value == "1")
      for spelled in ("-tp --tensor-parallel-size =", "-pp --pipeline-parallel-size =", "-dp --data-parallel-size =")),
]
# fmt: on
