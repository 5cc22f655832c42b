from durations import seconds


def test_hours() -> None:
    assert seconds("1h 30m") == 5400


def test_a_fraction() -> None:
    assert seconds("1.5m") == 90


def test_a_fraction_alone() -> None:
    assert seconds(".5s") == 0.5
