"""The `plan` command: what it reads, what it plans for, and what it concludes."""

import json
import shutil
import types
from unittest import mock

import jax
import numpy as np
import pytest
from huggingface_hub import constants

from bench.synthetic import flash_next
from pallas_kernels.backend import nvrtc
from strata_jax import Config, ExpertProfile, StrataError, plan
from strata_jax.base.notices import Notices
from strata_jax.models.registry import read_model
from strata_jax.planning import devices, hardware, planner
from strata_jax.planning.footprint import active_bytes, nbytes
from strata_jax.planning.planner import StageResources
from strata_jax.weights.locate import find_model, open_model
from strata_jax.weights.model_file import open_gguf
from tests.support import pretrained, tiny
from tests.support.common import DATA, ROOT
from tests.support.full_size import write_flash_next
from tests.support.gguf_folders import WEIGHT, write_with_mtp_apart
from tests.support.mock_hub import REPO, MockHub, go_offline

pytestmark = pytest.mark.usefixtures("hub_at")

GIB = 1 << 30
SMALL = "--context", 128, "--prefill_chunk", 16, "--slots", 1


@pytest.fixture
def run(capsys):
    def run(name, *flags):
        args = plan._parser().parse_args(list(map(str, ["--model", name, "--ram", "64GiB", *flags])))
        run.status = plan._main(args)
        return " ".join(capsys.readouterr().out.split())

    return run


@pytest.fixture
def planned(run):
    return lambda *args: json.loads(run(*args, "--json"))


@pytest.fixture
def granite(model):
    return model("granitemoe")


@pytest.fixture
def shards(tmp_path):
    (folder := tmp_path / "repo").mkdir()
    return tiny.build_shards(folder, "granitemoe")


def to_download(answer):
    return sum(disk["to_download"] for disk in answer["disks"])


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])


# What it reads


def test_flash_next_is_planned_from_its_headers_alone(tmp_path, publish, hub_server, planned):
    folder = write_flash_next(tmp_path / "repo")
    publish(folder)
    answer = planned(REPO, "--config", "p4x3.yaml", "--device_memory", "7488MiB")  # as with ECC off
    assert 10e6 < hub_server.bytes_sent < 16e6
    assert to_download(answer) == sum(path.stat().st_size for path in folder.iterdir()) > 75e9
    assert (answer["resident_experts"], answer["experts"]) == (8131, 24576)
    assert answer["ram"]["tables"] == pytest.approx(29.1e9, rel=0.01)
    assert not list(tmp_path.glob("hub/**/*.gguf"))


@pytest.mark.parametrize("name", ["llama", "qwen4exp", "quantized", "gpt-oss", "gemma4", "deepseek2"])
def test_headers_give_the_plan_that_weights_do(model, tmp_path, planned, name):
    cut(short := shutil.copyfile(model(name), tmp_path / "m.gguf"), 1000)
    whole, early = (planned(path, "--cards", "p4,p4", *SMALL) for path in (model(name), short))
    assert whole.pop("disks") == [] and 960 < early.pop("disks")[0]["to_download"] <= 1000
    assert early == whole
    with pytest.raises(StrataError, match="is cut short"):
        open_model(str(short))


def test_a_fitted_head_is_planned_beside_a_model_with_no_weights(granite, tmp_path, planned):
    cut(short := shutil.copyfile(granite, tmp_path / "m.gguf"), 1000)
    assert planned(short, "--mtp", DATA / "version1/head.gguf", *SMALL)["stages"][0]["bytes"]["drafter"]


def test_shards_that_are_still_downloading(shards, planned):
    whole = planned(shards[0], *SMALL)["stages"]
    cut(shards[2], 1024)
    assert planned(shards[0], *SMALL)["stages"] == whole
    shards[2].write_bytes(shards[2].read_bytes()[:100])
    with pytest.raises(StrataError, match="is cut short in its header"):
        planned(shards[0])
    shards[2].unlink()
    with pytest.raises(StrataError, match=f"{shards[2].name} is missing, .*hf://"):
        planned(shards[0])


@pytest.mark.parametrize(("shape", "cause"), [((1 << 40, 1 << 10), "64 TiB"), ((2, 1 << 21), "4 MiB")])
def test_a_short_file_may_not_claim_any_size(tmp_path, shape, cause):
    path = tiny.write(tmp_path / "m.gguf", {}, {"t": tiny.as_f32(np.zeros((3, 5)))})
    path.write_bytes(path.read_bytes().replace(np.uint64([5, 3]).tobytes(), np.uint64(shape[::-1]).tobytes()))
    with pytest.raises(StrataError, match=f"is damaged: .* limit of {cause}"):
        find_model(str(path)).outline()


def test_what_the_cache_has_is_read_from_there(shards, publish, planned, monkeypatch):
    sent = publish(shards[0].parent)
    sizes, first = [path.stat().st_size for path in shards], planned(REPO, *SMALL)
    assert to_download(first) == sum(sizes)
    cached = open_model(REPO).path.with_name(shards[1].name)
    sent.clear()
    assert planned(REPO, *SMALL)["disks"] == [] and not sent
    go_offline(monkeypatch)
    assert planned(REPO, *SMALL)["stages"] == first["stages"]
    cached.resolve().unlink()
    with pytest.raises(StrataError, match="HF_HUB_OFFLINE is set; the hub's cache lacks"):
        planned(REPO)
    publish(shards[0].parent)
    assert to_download(planned(REPO, *SMALL)) == sizes[1] and sent == [shards[1].name]


def test_the_token_goes_to_the_hub_and_not_where_it_redirects(
    shards, publish, hub_server, planned, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    publish(shards[0].parent)
    with MockHub() as hub_server.cdn:
        hub_server.cdn.commits = hub_server.commits
        assert planned(REPO, *SMALL)["experts"] == 32
    assert set(hub_server.tokens) == {"Bearer made-up"} and hub_server.cdn.tokens == [None] * 3


def test_a_hub_that_fails_or_has_a_short_file_gives_one_line(shards, publish, hub_server, planned):
    cut(shards[1], 1024)
    publish(shards[0].parent)
    with pytest.raises(StrataError, match=f"org/repo/{shards[1].name} is cut short"):
        planned(REPO)
    hub_server.after_request = lambda path: "/tree/" in path and hub_server.commits.clear()
    with pytest.raises(StrataError, match=f"{shards[0].name} cannot be fetched: .*revision not found"):
        planned(REPO)


def test_an_mtp_file_in_the_hub_is_not_downloaded(tmp_path, publish, planned):
    (folder := tmp_path / "repo").mkdir()
    write_with_mtp_apart(folder)
    tiny.write(folder / "mmproj-F32.gguf", {}, WEIGHT)
    publish(folder)
    answer = planned(REPO, "--mtp", REPO, *SMALL)
    assert answer["stages"][0]["bytes"]["drafter"] and not (tmp_path / "hub").exists()
    assert to_download(answer) == sum(path.stat().st_size for path in folder.glob("*m-F32.gguf"))


def test_safetensors_are_neither_downloaded_nor_imported(tmp_path, publish, planned):
    weights = pretrained.shard(folder := pretrained.save(tmp_path / "granite"))
    publish(folder)
    from_hub, from_disk = planned(REPO, *SMALL), planned(folder, *SMALL)
    assert not list(tmp_path.glob("hub/**/*.safetensors")) and not (tmp_path / "imports").exists()
    assert (to_download(from_hub), to_download(from_disk)) == (sum(p.stat().st_size for p in weights), 0)
    imported = open_model(REPO).path
    assert from_hub["disks"][0]["to_import"] == pytest.approx(imported.stat().st_size, abs=32)
    assert from_hub["stages"] == from_disk["stages"] == planned(imported, *SMALL)["stages"]
    weights[0].write_bytes(weights[0].read_bytes()[:20])
    with pytest.raises(StrataError, match="has a header that is damaged or cut short"):
        planned(folder)


def test_a_tokenizer_that_a_load_would_refuse_is_refused(tmp_path, planned):
    with pytest.raises(StrataError, match="unheard-of"):
        planned(tiny.build(tmp_path / "m.gguf", "llama", {"tokenizer.ggml.pre": "unheard-of"}))


# What it plans for


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--config p4x3.yaml", [(6976, 192)] * 3),
        ("--config p4x3.yaml --strict --devices 2", [(6976, 192)] * 2),
        ("--config 4080sx2.yaml", [(14656, 736)] * 2),
        ("--config single-gpu.yaml", [(10944, 360)]),
        ("--config p4x3.yaml --platform cpu", []),
        ("--config p4x3.yaml --cards RTX-3090", [(22144, 936)]),
        ("--config cpu.yaml --cards P40,P4", [(6976, 192), (21056, 346)]),
        ("--cards p40,p4 --devices 0,1", [(21056, 346), (6976, 192)]),
        ("--cards t4", [(13696, 320)]),
        ("--cards l4", [(20736, 300)]),
        ("--cards p4 --devices 0,1,0", [(3456, 192), (6976, 192), (3456, 192)]),
        ("--cards p4 --devices 4 --expert_shards 2", [(6976, 192)] * 4),
        ("--cards 20GiB@800", [(18816, 800)]),
        ("--cards p4,p4 --bandwidth 100,200", [(6976, 100), (6976, 200)]),
        ("--config p4x3.yaml --device_memory 7.5GiB", [(7680, 192)] * 3),
        ("--device_memory 1GiB,2GiB", [(1024, 360), (2048, 360)]),
    ],
)
def test_absent_cards(granite, planned, flags, expected):
    answer = planned(granite, *SMALL, *flags.split())
    assert [(card["budget"] >> 20, card["bandwidth"]) for card in answer["cards"]] == expected
    assert answer["cards_absent"] == bool(expected)
    assert answer["stages"][0]["budget"] == (expected[0][0] << 20 if expected else None)


def test_absent_cards_have_the_slots_of_wide_windows_unless_they_run_on_xla(granite, planned):
    assert [planned(granite, "--cards", card)["slots"] for card in ("3090", "p100")] == [64, 8]


def test_the_split_follows_the_bandwidths_or_the_config(granite, planned):
    assert planned(granite, "--device_memory", "1GB,1GB", "--bandwidth", "100,900")["split"] == [1]
    assert planned(granite, "--config", "p4x3.yaml")["split"] == [2, 3]


def test_a_gpu_that_is_here_comes_before_the_configs_cards(granite, planned, monkeypatch):
    gpu = types.SimpleNamespace(platform="gpu", device_kind="NVIDIA GeForce RTX 4080 SUPER")
    gpu.compute_capability = "8.9"
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 9))
    monkeypatch.setattr(devices, "has_gpu", lambda config: True)
    monkeypatch.setattr(devices, "choose_devices", lambda *_: [[gpu]])
    monkeypatch.setattr(devices, "check_mixed_gpus", lambda *_: None)
    monkeypatch.setattr(planner, "_resources", lambda *_: [StageResources(GIB, 1)])
    answer = planned(granite, "--config", "single-gpu.yaml", *SMALL)
    assert answer["cards"] == [{"title": gpu.device_kind, "budget": GIB, "bandwidth": 736, "on_xla": False}]
    assert not answer["cards_absent"] and planned(granite, "--cards", "p4", *SMALL)["cards_absent"]
    monkeypatch.setattr(nvrtc, "version", mock.Mock(side_effect=nvrtc.NotInstalled("there is no NVRTC")))
    assert "XLA's slow kernels" in planned(granite, *SMALL)["verdict"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--cards p4,p40 --expert_shards 2", "one kind, not Tesla P4 and Tesla P40"),
        ("--cards 8GiB@100,9GiB@100 --expert_shards 2", "one kind, not 8.00 GiB at 100 GB/s and 9.00"),
        ("--cards 3090,p40", r"GPU 1 \(Tesla P40\) is unlike the first card .* install jax 0.10.2"),
        ("--cards p4,3090 --devices [1]", "unlike the first card"),
        ("--cards t4 --device_memory 15GiB", "has 13.40 GiB free; lower it to 13696MiB"),
        ("--cards p4 --devices 0,0 --device_memory 4GiB", "8.00 GiB of GPU 0 for 2 stages"),
        ("--cards p4 --kernels native", "native runs on the CPU"),
        ("--cards p100 --strict", "Tesla P100 runs on XLA .*strict"),
    ],
)
def test_cards_that_a_load_would_refuse_are_refused(granite, run, monkeypatch, flags, cause):
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 1))
    with pytest.raises(StrataError, match=cause):
        run(granite, *SMALL, *flags.split())


@pytest.mark.parametrize(
    ("flags", "on_xla"),
    [("p100", [True]), ("p4,p100", [False, True]), ("t4 --kernels xla", [True]), ("3090,p40", [False] * 2)],
)
def test_the_verdict_says_which_cards_a_load_would_put_on_xla(granite, planned, monkeypatch, flags, on_xla):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    answer = planned(granite, *SMALL, "--cards", *flags.split())
    assert ("It would run" in answer["verdict"]) != any(on_xla)
    assert ("XLA's slow kernels" in answer["verdict"]) == any(on_xla)
    assert [card["on_xla"] for card in answer["cards"]] == on_xla


def test_an_absent_card_gives_the_share_that_a_load_would_take(granite, planned, monkeypatch):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.5")
    assert planned(granite, *SMALL, "--cards", "8GiB@100")["cards"][0]["budget"] == 4 * GIB


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--cards p5", "unknown card 'p5'; use one of p4, p40, .*20GiB@800"),
        ("--cards 20@800", "memory must be a size"),
        ("--cards 20GiB@fast", "bandwidth in GB/s must be a number"),
        ("--cards 1MiB@9", "too small"),
        ("--cards p4,p40 --devices 3", "names 2 cards, but devices needs 3"),
        ("--cards p4,p4,p4 --expert_shards 2", "must divide"),
        ("--cards p4,p4,p4 --bandwidth 1,2", "2 values for 3 devices"),
        ("--bandwidth 100", "needs --cards or --device_memory"),
        ("--ram_bandwidth 0", "ram_bandwidth must be a number"),
    ],
)
def test_a_bad_description_is_refused(granite, run, flags, cause):
    with pytest.raises(StrataError, match=cause):
        run(granite, *flags.split())


def test_cards_change_nothing_that_a_run_sees():
    config = Config.read("p4x3.yaml")
    assert config.cards == ("p4",) and config.to_dict() == config.replace(cards=None).to_dict()
    model = flash_next.hollow_model(3)
    assert (
        hardware.absent(config, model, Notices(True)).resources
        == [StageResources(6976 << 20, 192, (8, 64))] * 3
    )


def test_the_manual_lists_every_card():
    page = (ROOT / "docs/placement.md").read_text()
    rows = [
        f"`{name}` | {card.memory >> 20:,} | {card.bandwidth:,} |" for name, card in devices.KNOWN.items()
    ]
    assert not [row for row in rows if row not in page]


# What it concludes


@pytest.fixture
def token(granite):
    """Bytes: what a token reads in all, and of the experts."""
    model = read_model(open_gguf(granite))
    ffn = model.blocks[0].ffn
    experts = len(model.blocks) * ffn.used * nbytes(ffn.experts.resident) // 8
    return sum(map(active_bytes, model.blocks)) + nbytes(model.head), experts


def test_the_ceiling_is_bytes_over_bandwidths(granite, planned, token):
    def ceiling(*flags):
        found = planned(granite, *SMALL, *flags)["ceiling"]
        return pytest.approx(1e9 / found["tok_s"]), found["limit"]

    whole, experts = token
    dense, card = whole - experts, ("--cards", "8GiB@100")
    assert ceiling("--ram_bandwidth", 10) == (whole / 10, "ram")
    assert ceiling("--ram", "1GiB", "--disk_bandwidth", 0.5) == (whole / 0.5, "disk")
    assert ceiling(*card, "--devices", 2) == (whole / 100, "cards")
    assert ceiling(*card, "--devices", 2, "--expert_shards", 2) == (dense / 100 + experts / 200, "cards")
    assert ceiling(*card, "--expert_cache", 8, "--ram_bandwidth", 1) == (dense / 100 + 0.75 * experts, "ram")


def test_a_profile_says_how_often_the_cpu_is_needed(granite, planned, token, tmp_path):
    ExpertProfile(np.tile([0, 1, 1, 0, 0, 0, 4, 4], (4, 1))).save(path := tmp_path / "profile.json")
    answer = planned(granite, *SMALL, "--cards", "p4", "--expert_cache", 8, "--expert_profile", path)
    assert answer["ceiling"]["reads"]["ram"]["bytes"] == pytest.approx(0.2 * token[1])


def test_experts_that_ram_cannot_hold_are_read_from_the_disk(granite, planned, token):
    flags = *SMALL, "--cards", "p4", "--expert_cache", 0
    roomy = planned(granite, *flags)
    experts = roomy["ram"]["experts"]
    assert roomy["ram"]["needed"] == GIB + experts and "RAM is" not in roomy["verdict"]
    tight = planned(granite, *flags, "--ram", GIB + experts // 4)
    assert tight["ceiling"]["reads"]["disk"]["bytes"] == pytest.approx(0.75 * token[1])
    assert tight["runs"] and "would run slowly" in tight["verdict"]
    assert f"would be {roomy['ceiling']['tok_s']:,.0f} tok/s" in tight["verdict"]


def test_expert_ram_counts_as_a_lack_of_ram_does(granite, planned, token):
    experts = planned(granite, *SMALL)["ram"]["experts"]
    answer = planned(granite, *SMALL, "--expert_ram", f"{experts // 4}B")
    assert answer["ram"]["experts_on_disk"] == 0.75 * experts and "the coldest 75%" in answer["verdict"]
    assert answer["ceiling"]["reads"]["disk"]["bytes"] == pytest.approx(0.75 * token[1])
    assert (answer["advice"]["setting"], answer["advice"]["value"]) == ("expert_ram", "auto")


def test_a_size_that_does_not_bind_is_not_blamed(granite, planned):
    assert "RAM is" in planned(granite, *SMALL, "--ram", "1GiB", "--expert_ram", "1GiB")["verdict"]
    assert not planned(granite, *SMALL, "--kernels", "xla", "--expert_ram", 0)["ram"]["experts_on_disk"]


def test_a_drafters_ram_is_no_room_for_experts(model, planned):
    roomy, none = (planned(model("qwen4exp"), *SMALL, "--expert_ram", size) for size in ("auto", 0))
    assert (
        none["ram"]["experts_on_disk"]
        == roomy["ram"]["experts"]
        == roomy["stages"][0]["bytes"]["experts"] * 5 / 4
    )
    assert none["ceiling"]["reads"]["disk"]["bytes"] == pytest.approx(
        roomy["stages"][0]["bytes"]["experts"] * 3 / 8
    )


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    return write_flash_next(tmp_path_factory.mktemp("plan") / "repo")


def test_a_prompts_ceiling_is_that_of_the_slowest_part(full_size, planned):
    def ceiling(*flags):
        return tuple(planned(full_size, *flags)["prefill_ceiling"].values())

    rate, limit = ceiling("--cpu_workers", 2)
    assert limit == "cpu" and ceiling("--cpu_workers", 4) == (pytest.approx(2 * rate), "cpu")
    experts = planned(full_size)["ram"]["experts"]  # of which 512 rows choose all
    assert ceiling("--expert_ram", 0, "--disk_bandwidth", 1) == (
        pytest.approx(512e9 / experts, rel=1e-3),
        "disk",
    )
    assert (
        ceiling("--cards", "3090", "--cpu_workers", 1)[1] == "bus"
        and ceiling("--cards", "a100")[1] == "cards"
    )


def test_the_advice_weighs_a_prompt_against_its_answer(full_size, planned):
    flags = "--config", "p4x3.yaml", "--cpu_workers", 4
    usual, short = planned(full_size, *flags), planned(full_size, *flags, "--prefill_chunk", 128)
    assert (
        short["ceiling"]["tok_s"] >= usual["ceiling"]["tok_s"] and (usual["advice"] or {}).get("value") != 128
    )
    on_disk = planned(full_size, "--ram", "30GiB", "--cpu_workers", 8)
    advice = on_disk["advice"]
    assert (advice["setting"], advice["value"]) == ("prefill_chunk", 2048)
    assert (
        advice["tok_s"] < on_disk["ceiling"]["tok_s"]
        and advice["prefill_tok_s"] > 3 * on_disk["prefill_ceiling"]["tok_s"]
    )


def test_kv_on_the_host_counts_as_ram(full_size, planned):
    flags = "--config", "p4x3.yaml", "--context", 262144
    answer = planned(full_size, *flags)
    assert answer["ram"]["state"] == answer["host_kv_bytes"] > 3 * GIB
    assert planned(full_size, *flags, "--ram", "3GiB")["kv_resident"] == "all"
    assert "pinned RAM" in planned(full_size, *flags, "--ram", "3GiB", "--kv_resident", 32768)["verdict"]


def test_weights_that_are_all_on_the_cards_are_not_said_to_be_read_from_the_disk(granite, planned):
    verdict = planned(granite, *SMALL, "--cards", "p4", "--ram", "768MiB")["verdict"]
    assert "256.0 MiB short for the program itself" in verdict and "disk" not in verdict


def test_a_full_disk_is_a_no(shards, publish, run, monkeypatch):
    publish(shards[0].parent)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=1, free=1))
    assert "It will not run until" in run(REPO, *SMALL) and run.status == 1


@pytest.mark.parametrize(
    ("flags", "setting", "value"),
    [
        ("--cards p4 --expert_cache 0", "expert_cache", "auto"),
        ("--cards 8GiB@10,8GiB@900 --split 3", "split", "auto"),
        ("--device_memory 20MiB --context 262144", "context", 32768),
        ("--device_memory 20MiB --context 4096 --prefill_chunk 4096", "prefill_chunk", 512),
    ],
)
def test_the_advice_does_what_it_says(tmp_path, planned, flags, setting, value):
    path = tiny.build(tmp_path / "long.gguf", "granitemoe", {"granitemoe.context_length": 1 << 20})
    before = planned(path, *SMALL, *flags.split())
    assert (before["advice"]["setting"], before["advice"]["value"]) == (setting, value)
    assert before["runs"] == ("--cards" in flags)
    assert f"--{setting.replace('_', '-')} {value}," in before["verdict"]
    after = planned(path, *SMALL, *flags.split(), f"--{setting}", value)
    assert after["runs"] and after["ceiling"]["tok_s"] == before["advice"]["tok_s"]


def test_the_text_says_what_it_is_for_and_ends_with_a_verdict(granite, run):
    text = run(granite, "--config", "p4x3.yaml", *SMALL)
    assert text.startswith("A plan for cards as described") and "3 x Tesla P4 (6.81 GiB usable)" in text
    assert "32 of 32 experts are resident" in text and "at an assumed 192 GB/s" in text
    assert "It would run wholly on the cards" in text and text.endswith("with an answer of 500 by 2%.")
    assert "It will run on the CPU" in run(granite, *SMALL) and run.status == 0
    text = run(granite, "--device_memory", "100kB", *SMALL)
    assert "It will not run: stage 0 needs" in text and "No one setting" in text and run.status == 1
