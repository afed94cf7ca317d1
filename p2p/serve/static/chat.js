// A conversation through the server's own OpenAI routes. `call` is `fetch` with the key.

// It is kept for this tab alone, so that it outlasts a reload and no later user finds it.
const KEPT_AS = "p2p-chat";

function startChat(call) {
  const log = byId("log");
  const box = byId("question");
  let turns = [];
  let asking = null;

  function keepingScroll(change) {
    const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 30;
    change();
    if (wasAtEnd) log.scrollTop = log.scrollHeight;
  }

  function say(kind, text = "") {
    const bubble = html("div", { class: kind, dir: "auto" }, text);
    log.append(bubble);
    log.scrollTop = log.scrollHeight;
    return bubble;
  }

  // Returns a function that shows the turn's answer as it then is.
  function addTurn(turn) {
    say("user", turn.question);
    const [thought, bubble, rate] = [say("thought"), say("assistant"), say("rate")];
    const update = () =>
      keepingScroll(() => {
        setText(thought, turn.thought);
        bubble.replaceChildren(...markdown(turn.answer));
        setText(rate, turn.rate ? `${figure(turn.rate)} tokens/s` : "");
        if (turn.isOver && !turn.answer) bubble.remove();
      });
    update();
    return update;
  }

  function keep() {
    try {
      sessionStorage.setItem(KEPT_AS, JSON.stringify(turns));
    } catch {} // Storage may be full, or forbidden.
  }

  async function ask(question, signal) {
    // Many chat templates refuse two questions in a row, so one with no answer is left out.
    const messages = turns.filter((turn) => turn.answer).flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.answer },
    ]);
    messages.push({ role: "user", content: question });
    const turn = { question, thought: "", answer: "", rate: 0 };
    turns.push(turn);
    const update = addTurn(turn);
    let first, frame;
    try {
      const models = await (await succeeded(call("v1/models", { signal }))).json();
      const counted = { include_usage: true, continuous_usage_stats: true };
      const request = { model: models.data[0].id, messages, stream: true, stream_options: counted };
      const options = { method: "POST", body: JSON.stringify(request), signal };
      for await (const event of events(await succeeded(call("v1/chat/completions", options)))) {
        if (event.error) throw new Error(event.error.message ?? event.error);
        const delta = event.choices?.[0]?.delta ?? {};
        const now = { atS: performance.now() / 1000, tokens: event.usage?.completion_tokens };
        if (now.tokens) first ??= now;
        if (now.atS > first?.atS) turn.rate = (now.tokens - first.tokens) / (now.atS - first.atS);
        turn.answer += delta.content ?? "";
        turn.thought += delta.reasoning ?? "";
        cancelAnimationFrame(frame);
        frame = requestAnimationFrame(update);
      }
    } catch (error) {
      if (!signal.aborted) say("error", error.message);
    }
    turn.isOver = true;
    update();
    keep();
  }

  function setAsking(controller) {
    asking = controller;
    byId("send").hidden = Boolean(asking);
    byId("stop").hidden = !asking;
  }

  byId("ask").addEventListener("submit", async (event) => {
    event.preventDefault();
    const content = box.value.trim();
    if (asking || !content) return;
    box.value = "";
    setAsking(new AbortController());
    await ask(content, asking.signal);
    setAsking(null);
  });
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("ask").requestSubmit();
  });
  byId("stop").addEventListener("click", () => asking?.abort());
  byId("clear").addEventListener("click", () => {
    asking?.abort();
    turns = [];
    keep();
    log.replaceChildren();
  });
  addEventListener("pagehide", keep);
  try {
    turns = JSON.parse(sessionStorage.getItem(KEPT_AS)) ?? [];
  } catch {}
  for (const turn of turns) addTurn({ ...turn, isOver: true });
}

async function succeeded(request) {
  const response = await request;
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? body?.error ?? response.statusText;
  throw new Error(`The server answered ${response.status}: ${message}`);
}

// The JSON values in a stream of server-sent events.
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}
