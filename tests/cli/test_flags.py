"""What each of llama.cpp's flags and variables does: it is obeyed, noted as having no effect, or refused."""

import json
import shlex

import pytest

from longdraft.cli.app import command_group
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from tests.support import tiny

# Spellings, then a value, then the variable after LLAMA_ARG_. This list is llama.cpp's, not derived from ours.
OUTCOMES = {
    "obeyed": """
        --context-shift $CONTEXT_SHIFT | --keep : 1 | -np --parallel : 1 $N_PARALLEL
        -m --model : x $MODEL | --shard --ple : x $SHARD | -hf -hfr --hf-repo : a/b $HF_REPO
        -hff --hf-file : x $HF_FILE | -hft --hf-token : x | --offline $OFFLINE | --override-kv : a=int:1
        --lora : x | --lora-scaled : x:0.5
        -md --model-draft --spec-draft-model : x $SPEC_DRAFT_MODEL
        -hfd -hfrd --hf-repo-draft --spec-draft-hf : a/b $SPEC_DRAFT_HF_REPO | -c --ctx-size : 9 $CTX_SIZE
        -n --predict --n-predict : -2 $N_PREDICT | -b --batch-size : 9 $BATCH | -ub --ubatch-size : 9 $UBATCH
        -t --threads : 9 $THREADS | -dev --device : none $DEVICE | --list-devices
        -devd --device-draft --spec-draft-device : none | -sm --split-mode : none $SPLIT_MODE
        -mg --main-gpu : 1 $MAIN_GPU | -ts --tensor-split : 1/2 $TENSOR_SPLIT
        -ngl --gpu-layers --n-gpu-layers : all $N_GPU_LAYERS
        -ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl : 9 $N_GPU_LAYERS_DRAFT | -fit --fit : off $FIT
        -fitt --fit-target : 9 $FIT_TARGET | -fitc --fit-ctx : 9 $FIT_CTX | -ctk --cache-type-k : q8_0 $CACHE_TYPE_K
        -ctv --cache-type-v : q4_0 $CACHE_TYPE_V
        -ctkd --cache-type-k-draft --spec-draft-type-k : f32 $SPEC_DRAFT_CACHE_TYPE_K
        -ctvd --cache-type-v-draft --spec-draft-type-v : f32 $SPEC_DRAFT_CACHE_TYPE_V
        --temp --temperature : 1 $TEMPERATURE | --top-k : 1 $TOP_K | --top-p : 1 $TOP_P | --min-p : 1 $MIN_P
        -s --seed : 1 | --repeat-penalty : 2 $REPEAT_PENALTY | --frequency-penalty : 2 $FREQUENCY_PENALTY
        --presence-penalty : 2 $PRESENCE_PENALTY | --repeat-last-n : 2 | --ignore-eos | --spec-type : mtp $SPEC_TYPE
        --spec-default | --spec-draft-n-max : 2 $SPEC_DRAFT_N_MAX | --spec-draft-n-min : 2 $SPEC_DRAFT_N_MIN
        --spec-draft-p-min --draft-p-min : 1 $SPEC_DRAFT_P_MIN | --spec-ngram-simple-size-n : 2 | -p --prompt : x
        -f --file : x | -sys --system-prompt : x | -sysf --system-prompt-file : x | -r --reverse-prompt : x
        --no-escape | -no-cnv --no-conversation | --chat-template : {} $CHAT_TEMPLATE
        --chat-template-file : x $CHAT_TEMPLATE_FILE | --chat-template-kwargs : {} $CHAT_TEMPLATE_KWARGS
        -v --verbose --log-verbose | -cmoe --cpu-moe $CPU_MOE | -ncmoe --n-cpu-moe : 1 $N_CPU_MOE
        -cmoed --cpu-moe-draft --spec-draft-cpu-moe $SPEC_DRAFT_CPU_MOE
        -ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe : 1 $SPEC_DRAFT_N_CPU_MOE
        -ot --override-tensor : exps=CPU $OVERRIDE_TENSOR | -j --json-schema -jf --json-schema-file : x
        -otd --override-tensor-draft --spec-draft-override-tensor : x | -rea --reasoning : off $REASONING
        --reasoning-effort : low $REASONING_EFFORT | --reasoning-format : none $THINK
        --dry-multiplier --dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker : 1
        -l --logit-bias : 1+1 | --reasoning-budget : 0 $THINK_BUDGET | --prompt-cache : x
        --reasoning-budget-message : x $THINK_BUDGET_MESSAGE | --prompt-cache-all --prompt-cache-ro
        --grammar --grammar-file : x | --no-reasoning-preserve | --rope-scaling : yarn $ROPE_SCALING_TYPE
        --rope-scale : 4 $ROPE_SCALE | --rope-freq-base : 9 $ROPE_FREQ_BASE | --rope-freq-scale : 0.5 $ROPE_FREQ_SCALE
        --yarn-orig-ctx : 9 $YARN_ORIG_CTX | --yarn-ext-factor : 0 $YARN_EXT_FACTOR
        --yarn-attn-factor : 2 $YARN_ATTN_FACTOR | --yarn-beta-slow : 2 $YARN_BETA_SLOW
        --yarn-beta-fast : 9 $YARN_BETA_FAST | --no-mmap --no-op-offload | --moe-cache-mib : 0 $MOE_CACHE_MIB""",
    "already so": """
        -e --escape | --no-context-shift | -kvo --kv-offload $KV_OFFLOAD | -st --single-turn | --no-display-prompt
        --reasoning-preserve $REASONING_PRESERVE | --mmap $MMAP | --op-offload
        --show-timings | --samplers : penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature
        --sampler-seq --sampling-seq : edskypmxt | --typical --typical-p : 1.0 | --top-nsigma --top-n-sigma : -1
        --xtc-probability --dynatemp-range --mirostat : 0 | -rea --reasoning : auto $REASONING
        --reasoning-effort : default | --reasoning-budget : -1 | --adaptive-target : -1 | --no-skip-chat-parsing
        -gan --grp-attn-n : 1 $GRP_ATTN_N""",
    "noted": """
        -lm --load-mode : mmap $LOAD_MODE | --check-tensors | -tb --threads-batch : 1
        -fa --flash-attn : on $FLASH_ATTN | --xtc-threshold --dynatemp-exp --mirostat-lr --mirostat-ent : 1
        --spec-draft-p-split --draft-p-split : 1 $SPEC_DRAFT_P_SPLIT
        --spec-draft-sampling : greedy $SPEC_DRAFT_SAMPLING
        --spec-ngram-simple-size-m --spec-ngram-simple-min-hits --spec-ngram-map-k-size-n --spec-ngram-map-k-size-m : 1
        --spec-ngram-map-k-min-hits --spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m : 1
        --spec-ngram-map-k4v-min-hits --spec-ngram-mod-n-match --spec-ngram-mod-n-min --spec-ngram-mod-n-max : 1
        --mlock --no-mmproj -mli --multiline-input --no-jinja | --jinja $JINJA
        --display-prompt --no-show-timings --warmup --no-warmup
        --simple-io --log-disable | -co --color : auto | --host --port --alias : 1
        -C --cpu-mask -Cr --cpu-range --cpu-strict --prio --poll -Cb --cpu-mask-batch -Crb --cpu-range-batch : 1
        --cpu-strict-batch --prio-batch --poll-batch --spec-draft-threads -tbd --spec-draft-threads-batch : 1
        -Cd -Crd -Cbd --cpu-strict-draft --prio-draft --poll-draft --spec-draft-prio-batch --poll-batch-draft : 1
        --swa-full $SWA_FULL | -ctxcp --ctx-checkpoints --swa-checkpoints : 1 $CTX_CHECKPOINTS | --perf --no-perf $PERF
        --verbose-prompt --repack -nr --no-repack --no-host -bs --backend-sampling
        -mm --mmproj : x $MMPROJ | -mmu -mmdev --image-min-tokens --video-fps --adaptive-decay -lzm --rpc : 1
        --moe-cache-cpu-share -ncffn --spec-draft-n-ubatch --log-file --log-colors -lv : 1
        --log-jsonl --log-prefix --no-log-timestamps --no-mmproj-offload --no-spec-draft-backend-sampling""",
    "refused": """
        -sm : row $SPLIT_MODE | -sm : tensor | -nkvo --no-kv-offload
        --samplers : temperature;top_k | --sampler-seq : tekpm | --typical --top-nsigma --xtc-probability : 0.5
        --dynatemp-range --mirostat : 1
        -bf --binary-file --in-prefix --in-suffix -o --output --output-file : x
        --draft --draft-n --draft-max --draft-min --draft-n-min : 1
        --spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits : 1
        -cnv --conversation -i --interactive -if --interactive-first -sp --special
        --control-vector --control-vector-scaled --image --audio --video -mu -dr --server-base : x
        --adaptive-target -gan --spec-synth-len --spec-synth-rates : 2 | --skip-chat-parsing $SKIP_CHAT_PARSING
        --version -cl --cache-list --completion-bash --gpt-oss-20b-default --in-prefix-bos""",
}
CASES = [
    (outcome, entry.strip())
    for outcome, table in OUTCOMES.items()
    for entry in table.replace("\n", "|").split("|")
    if entry.strip()
]
RUN = command_group().commands["run"]


@pytest.fixture
def outcome_of(capsys):
    defaults = RUN.make_context("run", []).params

    def judge(name, words):
        try:
            parameters = RUN.make_context("run", words).params
        except Exception as error:
            assert name in error.message and "unknown" not in error.message
            return "refused"
        if said := capsys.readouterr().err:
            assert f"{name} has no effect: " in said and parameters == defaults
            return "noted"
        return "already so" if parameters == defaults else "obeyed"

    return judge


@pytest.mark.parametrize(("expected", "entry"), CASES)
def test_each_flag_and_its_variable(expected, entry, outcome_of, monkeypatch):
    entry, _, variable = entry.partition(" $")
    spellings, _, value = entry.partition(" : ")
    for spelling in spellings.split():
        assert outcome_of(spelling, [spelling, value][: 1 + bool(value)]) == expected, spelling
    if variable:
        monkeypatch.setenv(f"LLAMA_ARG_{variable}", value or "enabled")
        assert outcome_of(f"LLAMA_ARG_{variable}", []) == expected


@pytest.mark.parametrize(("variable", "value"), [("LLAMA_ARG_MMAP", "off"), ("LLAMA_ARG_NO_MMAP", "1")])
def test_a_variable_turns_off_a_switch_that_is_on_by_default(variable, value, monkeypatch):
    expected = RUN.make_context("run", ["--no-mmap"]).params
    monkeypatch.setenv(variable, value)
    assert RUN.make_context("run", []).params == expected


def test_flags_beat_variables_and_a_no_variable_beats_its_twin(outcome_of, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CONTEXT_SHIFT", "1")
    monkeypatch.setenv("LLAMA_ARG_NO_CONTEXT_SHIFT", "")
    assert outcome_of("", []) == "already so"
    monkeypatch.setenv("LLAMA_ARG_MODEL", "old.gguf")
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "5")
    parameters = RUN.make_context("run", ["-hf", "a/b", "-c", "7"]).params
    assert (parameters["model"], parameters["hf_repo"], parameters["context"]) == (None, "a/b", 7)
    monkeypatch.setenv("LLAMA_ARG_KV_OFFLOAD", "0")
    assert outcome_of("LLAMA_ARG_KV_OFFLOAD", []) == "refused"


def test_all_refused_flags_are_listed_at_once_with_their_successors(run_small):
    code, _, err = run_small(*shlex.split("-p hi --draft-max 8 -sm row --mirostat 2 --new x"))
    assert code == 2
    assert all(
        part in err for part in ("--draft-max: it is now --spec-draft-n-max", "-sm row", "--mirostat:", "--new:")
    )


def test_a_flag_with_two_values_is_refused_once(run_small):
    code, _, err = run_small("--control-vector-layer-range", 1, 9, "-p", "hi")
    assert code == 2 and "control vectors are not supported" in err and "unexpected" not in err


def test_shards_add_up_and_the_largest_margin_counts(capsys):
    parameters = RUN.make_context("run", shlex.split("--shard a,b --ple c -fitt 512,2048")).params
    assert (parameters["shards"], parameters["margin"]) == ("a,b,c", 2048)
    assert capsys.readouterr().err == "note: -fitt 512,2048 leaves the largest, 2048 MiB, free on every device\n"


@pytest.fixture
def result(longdraft, mixed):
    def run(line):
        common = "-p", "abc abc abc", "-n", 30, "-s", 1, "--ignore-eos", "--backend", "cpu", "--json"
        code, out, err = longdraft("-m", mixed.path, *common, *shlex.split(line.replace("SELF", str(mixed.path))))
        return json.loads(out) | {"stderr": err} if code == 0 else {"code": code, "stderr": err}

    return run


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--host ::1 --port 8080 --alias x -np 1 --jinja --no-mmap --no-mmproj -fa -ngl 99", "-ngl has no effect"),
        ("--spec-type ngram-mod,ngram-map-k --spec-ngram-mod-n-max 64", "ngram-mod uses the one n-gram drafter"),
        ("-dev CPU,CPU,CPU -sm layer --tensor-split 1,1,1 -md SELF -devd CPU,CPU", "[layer 1], cpu"),
        ("-dev cpu,CPU -ts 0/1 -ngl 1 -ub 4 -md SELF -ngld 0 -ctkd q4_0 -ctvd q8_0", "[layers 0-1], cpu"),
        (
            "--override-kv llama.nextn_predict_layers=int:1 --spec-type none",
            "no drafts",
        ),  # it claims an MTP head and has none
        ("-dev CPU,CPU -sm none -mg 1 -b 3 -fit off -c 256 -n 30", "context 256"),
    ],
)
def test_published_lines_run_and_change_no_token(result, line, said):
    changed = result(line)
    assert said in changed["stderr"] and changed["tokens"] == result("")["tokens"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--spec-type mtp --override-kv llama.nextn_predict_layers=int:1", "draft-mtp needs an MTP head"),
        ("-dev CUDA7", "'CUDA7', which is not a usable device"),
        ("-dev CPU,CPU -ts 1,1,1", "3 shares for 2 devices"),
        ("-dev CPU,CPU -ts 1,-1", "must be numbers"),
        ("-dev CPU -sm none -mg 1", "-mg 1 is out of range"),
        ("-ngl most", "-ngl must be"),
        ("-ctk q3", "not a cache type"),
        ("--kv-cache-dtype fp8_e5m2", "Choose from: auto, float16"),
        ("--kv-cache-dtype fp8 -ctv q4_0", "contradicts -ctk or -ctv"),
        ("-fit maybe", "on or off"),
        ("--override-kv a=list:1", "KEY=TYPE:VALUE"),
        ("--chat-template vicuna", "only chatml"),
        ("-fitt 1024,x", "not a number of MiB"),
        ("--rope-scale 0", "--rope-scale must be a positive"),
        ("--rope-freq-base nan", "--rope-freq-base must be a positive"),
        ("--yarn-ext-factor 0.5", "must be 0, 1 or -1"),
        ("--chat-template-kwargs []", "JSON object"),
        ("--shard SELF", "repeats the tensor"),
    ],
)
def test_a_bad_value_is_refused(result, line, message):
    refused = result(line)
    assert refused["code"] == 2 and message in refused["stderr"]


def test_the_cache_type_reaches_the_model_or_is_refused(result, run_small):
    assert result("-ctk q4_0 -ctv q4_0 -n 200")["tokens"] != result("-n 200")["tokens"]
    code, _, err = run_small("-p", "hi", "-ctv", "q8_0")
    assert code == 2 and "multiple of 32, and small.gguf has 24" in err


def test_a_run_that_may_outgrow_its_context_is_warned_of(result):
    assert "fewer than -n" in result("-c 256 -n 250")["stderr"]


def test_templates_and_metadata_can_be_replaced(result, tmp_path):
    (tmp_path / "t").write_text("{{ messages[0].content[:4] }}{{ extra }}\n")
    (tmp_path / "s").write_text("the\n")
    line = f"""--chat-template-file {tmp_path}/t -sysf {tmp_path}/s --chat-template-kwargs '{{"extra": "!"}}'"""
    assert result(line)["prompt_tokens"] == [tiny.TOKENS.index("the"), 3]
    bos = "tokenizer.ggml.add_bos_token=bool:true,tokenizer.ggml.bos_token_id=int:0"
    assert result(f"--chat-template '{{{{ 1 }}}}' --override-kv {bos}")["prompt_tokens"] == [0, tiny.TOKENS.index("1")]


def test_chatml_is_built_in(result, mixed):
    text = "<|im_start|>system\nbe<|im_end|>\n<|im_start|>user\nabc abc abc<|im_end|>\n<|im_start|>assistant\n"
    assert result("--chat-template chatml -sys be -n 1")["prompt_tokens"] == Tokenizer(mixed).encode(text)


def test_devices_are_listed_with_no_model(longdraft):
    code, out, _ = longdraft("--list-devices", "--backend", "cpu")
    assert code == 0 and out.startswith("CPU: ") and "MiB free" in out
