import pytest

from marl.errors import InputError
from marl_arena.training.config import TrainOptions

TEXT = """\
env = "../envs/mine.py:make"  # é
steps = 1_000
no_share = true
out = "runs/a"

[kw]
limit = "None"

[seat]
agent_0 = "bots/bot.py:Name"
agent_1 = "package.module:Name"
agent_2 = "old@best"

[group]
"*" = "ppo"

[set]
gamma = 0.5
agent_0.lr = 0.1
network = "nets.py:Net"
"agent_1.init" = "old"
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "old").mkdir()

    def load(text, encoding="utf-8", **flags):
        (tmp_path / "config.toml").write_bytes(text.encode(encoding))
        return TrainOptions.of({"env": str(tmp_path / "config.toml"), **flags})

    return load


def test_paths_are_relative_to_the_file(load, tmp_path):
    config = load(TEXT)
    assert (config.env, config.out) == (f"{tmp_path}/../envs/mine.py:make", f"{tmp_path}/runs/a")
    assert list(config.seat.values()) == [
        f"{tmp_path}/bots/bot.py:Name",
        "package.module:Name",
        f"{tmp_path}/old@best",
    ]
    assert config.set == {
        "gamma": 0.5,
        "agent_0.lr": 0.1,
        "network": f"{tmp_path}/nets.py:Net",
        "agent_1.init": f"{tmp_path}/old",
    }
    assert (config.group, config.kw) == ({"*": "ppo"}, {"limit": None})


def test_a_bom_and_crlf_read_the_same(load):
    assert load(TEXT.replace("\n", "\r\n"), "utf-8-sig") == load(TEXT)


def test_flags_override_keys_entries_and_what_contradicts_them(load):
    config = load(TEXT, steps=5, team=["*"], seat={"*": "random"}, set={"lr": 0.2}, out="here")
    assert (config.steps, config.no_share, config.group, config.out) == (5, False, {}, "here")
    assert (config.set["gamma"], config.set["lr"]) == (0.5, 0.2)
    assert "agent_0.lr" not in config.set


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('env = "a"\nstep = 3', "unknown key 'step'. Did you mean 'steps'"),
        ('env = "a"\nsteps = "many"', "steps must be a valid integer, not 'many'"),
        ('env = "a"\nseed = true', "seed must be a valid integer, not True"),
        ('env = "a"\nteam = 3', "team must be a list of globs"),
        ('env = "a"\n[seat]\nx = 1', "seat must be a table of GLOB"),
        ('algo = "ppo"', "names no env"),
        ("env = a", "not valid TOML.*line 1"),
    ],
)
def test_what_is_wrong_is_named(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_another_encoding_is_named(load):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        load(TEXT, "utf-16")


def test_a_config_trains_from_any_folder_under_flags(marl, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "bot.py").write_text("def act(observation, mask): return 0")
    (folder / "a.toml").write_text('env = "CartPole-v1"\nsteps = 9\nout = "r"\nseat."*" = "bot.py"')
    trained = marl("train", "project/a.toml", "--steps", 32, "--json").json()
    assert (trained["run"], trained["steps"]) == (str(folder / "r"), 32)


def test_a_seed_and_seeds_override_each_other(load):
    assert load('env = "a"\nseeds = [1, 2]', seed=0).seeds is None
    assert "seed" not in load('env = "a"\nseed = 1', seeds=[2]).model_fields_set
