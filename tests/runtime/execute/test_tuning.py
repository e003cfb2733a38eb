"""Tuning and its cache. The timings are made up, so that each test knows the winner."""

from dataclasses import replace

import pytest

import fusion
from fusion.runtime.devices import open_device
from fusion.runtime.execute import tuning
from tests.devices import Dry, Logged
from tests.runtime.models import assert_matches, noise, parse, two_convs

FIXED = two_convs("1, 8, 5, 6")
FEED = {"x": noise(1, 8, 5, 6)}


@pytest.fixture(autouse=True)
def timed(tuning_folder, monkeypatch):
    """The problems and schedules that were timed. Each is faster than the one before."""
    schedules = []

    def time_schedule(_engine, problem, schedule):
        schedules.append((problem, schedule))
        return -len(schedules)

    monkeypatch.setattr(tuning, "time_schedule", time_schedule)
    return schedules


def launches(model=FIXED, device="emulator", feed=FEED, **options):
    with fusion.InferenceSession(model, logged := Logged(device), **options) as session:
        assert_matches(session.run(None, feed), model, feed)
        return [(call.kernel, call.grid) for call in logged.launched]


def test_nothing_is_timed_or_stored_unless_asked_for(timed, tuning_folder):
    launches()
    assert not timed and not tuning_folder.exists()


def test_later_sessions_take_the_winner_and_time_nothing(timed):
    default, tuned = launches(), launches(tune=True)
    timed.clear()
    assert launches() == launches(tune=True) == tuned != default
    assert not timed


def test_a_corrupt_result_is_ignored_and_timed_again(timed, tuning_folder):
    default, tuned = launches(), launches(tune=True)
    for entry in tuning_folder.iterdir():
        entry.write_bytes(b"junk")
    timed.clear()
    assert launches() == default
    assert launches(tune=True) == launches() == tuned
    assert timed


def test_a_winner_that_is_no_longer_a_candidate_is_ignored(monkeypatch):
    default, put = launches(), tuning.DiskCache.put

    def put_another(cache, key, value):
        return put(cache, key, b"a tile of another release" if cache.folder.name == tuning.FOLDER else value)

    monkeypatch.setattr(tuning.DiskCache, "put", put_another)
    launches(tune=True)
    assert launches() == default


def test_a_cache_that_cannot_be_written_still_tunes_the_session(tuning_folder):
    tuning_folder.touch()
    assert launches(tune=True) != launches()


def test_another_size_is_timed_once(timed):
    with fusion.InferenceSession(two_convs(), "emulator", tune=True) as session:
        counts = []
        for width in (6, 7, 6, 7):
            session.run(None, {"x": noise(1, 8, 5, width)})
            counts.append(len(timed))
    assert 0 < counts[0] < counts[1] == counts[2] == counts[3]


@pytest.mark.parametrize("change", ["product", "compute units", "kernel source"])
def test_a_result_holds_only_for_what_was_timed(timed, monkeypatch, change):
    launches(tune=True)
    timed.clear()
    device = open_device("emulator")
    if change == "product":
        device.name = "another"
    elif change == "compute units":
        device.target = replace(device.target, compute_units=28)
    else:
        monkeypatch.setattr(tuning, "_source_digest", lambda: "another")
    launches(device=device, tune=True)
    assert timed


def test_a_stored_winner_is_taken_only_if_it_is_built(monkeypatch):
    """Or a new size would compile."""
    monkeypatch.setattr(tuning, "CANDIDATES", 100)
    launched = []
    for tune in (True, False):
        session = fusion.InferenceSession(two_convs(), device := Dry(), tune=tune)
        built = set(device.loaded)
        session.run(None, FEED)
        launched.append({call.kernel for call in device.launched})
    assert not launched[0] <= built
    assert launched[1] <= built


@pytest.mark.parametrize("body", ["y = MatMul(x, x)", "y = ConvTranspose<strides = [2, 2]>(x, W)"])
def test_every_kind_that_has_a_choice_is_tuned(timed, body):
    model = parse(f"g (float[1, 8, 6, 6] x) => (y) {{ {body} }}", W=noise(8, 4, 2, 2))
    feed = {"x": noise(1, 8, 6, 6)}
    assert launches(model, feed=feed) != launches(model, feed=feed, tune=True) == launches(model, feed=feed)
    assert len(timed) == 2
