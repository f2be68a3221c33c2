import shutil

from duplex.load.questions import BUNDLED, Deck, bundled_texts, read_questions


def test_the_bundled_questions_are_many_distinct_small_and_of_two_to_four_seconds():
    questions = read_questions(24000)
    assert {question.text for question in questions} == set(bundled_texts().values())
    assert len(questions) == len(set(bundled_texts().values())) >= 48
    for start_s, end_s in (question.audible_s() for question in questions):
        assert 2 <= end_s - start_s <= 4
    assert sum(path.stat().st_size for path in BUNDLED.iterdir()) < 700_000


def test_no_caller_repeats_a_question_and_neighbours_differ_while_the_list_lasts():
    deck = Deck(range(12), seed=1)
    rounds = [[deck.deal(caller) for caller in range(4)] for _ in range(13)]
    assert all(len(set(asked)) == 12 for asked in zip(*rounds[:12], strict=True))
    assert all(len(set(together)) == 4 for together in rounds)


def test_the_seed_decides_the_order():
    def order(seed):
        deck = Deck(range(12), seed)
        return [deck.deal(0) for _ in range(12)]

    assert order(1) == order(1) != order(2)


def test_what_an_operating_system_leaves_beside_the_questions_is_passed_over(tmp_path):
    shutil.copy(BUNDLED / "01.ogg", tmp_path / "q.ogg")
    for name in ("._q.ogg", ".hidden.wav", ".DS_Store", "Thumbs.db"):
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    for name in ("__MACOSX", "takes.wav"):
        (tmp_path / name).mkdir()
    assert [question.text for question in read_questions(24000, tmp_path)] == ["q.ogg"]
