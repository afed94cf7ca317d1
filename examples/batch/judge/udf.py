QUESTION = 'Question: {question}\nAnswer: {answer}\n\nIs this answer correct? Say "yes" or "no".'
VERDICTS = {"choice": ["yes", "no"]}


async def answer_and_judge(row, ask, tries):
    """Asks again, with what it said before, until the model accepts its own answer."""
    messages = [{"role": "user", "content": row["question"]}]
    for attempt in range(1, tries + 1):
        answer = await ask(messages)
        to_judge = QUESTION.format(question=row["question"], answer=answer.text)
        verdict = await ask(to_judge, temperature=0, structured_outputs=VERDICTS)
        if verdict.text == "yes" or attempt == tries:
            return {"answer": answer.text, "accepted": verdict.text == "yes", "tries": attempt}
        messages += [answer.message, {"role": "user", "content": "That is wrong. Try again."}]
