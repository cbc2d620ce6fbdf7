"""Score a result file of `hvtrain infer` on easy-VQA's test split, beside a blind baseline.

    python examples/easy_vqa/score.py RESULTS.json

The baseline sees only the question, and gives that wording's commonest answer in training.
"""

import argparse
import json
from collections import Counter, defaultdict
from pathlib import Path

import easy_vqa


def blind_guesses(questions: list[str]) -> list[str]:
    asked, answered, _ = easy_vqa.get_train_questions()
    seen = defaultdict(Counter)
    for question, answer in zip(asked, answered, strict=True):
        seen[question][answer] += 1
    overall = Counter(answered)
    return [seen.get(question, overall).most_common(1)[0][0] for question in questions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path)
    results = json.loads(parser.parse_args().results.read_text())
    questions, answers, _ = easy_vqa.get_test_questions()
    by_id = {result["question_id"]: result["answer"] for result in results}
    if by_id.keys() != set(range(len(questions))):
        parser.error(f"these are not the results of the {len(questions):,} test questions")
    predictions = [by_id[number] for number in range(len(questions))]
    for name, guesses in (("model", predictions), ("question only", blind_guesses(questions))):
        right = sum(guess == answer for guess, answer in zip(guesses, answers, strict=True))
        print(f"{name}: {right / len(answers):.2%} ({right:,} of {len(answers):,})")


if __name__ == "__main__":
    main()
