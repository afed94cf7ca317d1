// A conversation through the server's own OpenAI routes. `call` is `fetch` with the key.

function startChat(call) {
  const log = byId("log");
  let messages = [];
  let asking = null;

  function keepingScroll(change) {
    const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 30;
    change();
    if (wasAtEnd) log.scrollTop = log.scrollHeight;
  }

  function say(kind, text = "") {
    const bubble = html("p", { class: kind, dir: "auto" }, text);
    log.append(bubble);
    log.scrollTop = log.scrollHeight;
    return bubble;
  }

  async function ask(content, signal) {
    const conversation = messages;
    const question = { role: "user", content };
    say("user", content);
    const bubble = say("assistant");
    const thought = html("p", { class: "thought", dir: "auto" });
    try {
      const models = await (await succeeded(call("v1/models", { signal }))).json();
      const request = { model: models.data[0].id, messages: [...conversation, question], stream: true };
      const options = { method: "POST", body: JSON.stringify(request), signal };
      for await (const event of events(await succeeded(call("v1/chat/completions", options)))) {
        if (event.error) throw new Error(event.error.message ?? event.error);
        const delta = event.choices?.[0]?.delta ?? {};
        keepingScroll(() => {
          if (delta.content) bubble.append(delta.content);
          if (delta.reasoning) {
            thought.append(delta.reasoning);
            bubble.before(thought);
          }
        });
      }
    } catch (error) {
      if (!signal.aborted) say("error", error.message);
    }
    // Many chat templates refuse two questions in a row, so one with no answer is forgotten.
    if (!bubble.textContent) bubble.remove();
    else conversation.push(question, { role: "assistant", content: bubble.textContent });
  }

  function setAsking(controller) {
    asking = controller;
    byId("send").hidden = Boolean(asking);
    byId("stop").hidden = !asking;
  }

  byId("ask").addEventListener("submit", async (event) => {
    event.preventDefault();
    const content = byId("question").value.trim();
    if (asking || !content) return;
    byId("question").value = "";
    setAsking(new AbortController());
    await ask(content, asking.signal);
    setAsking(null);
  });
  byId("stop").addEventListener("click", () => asking?.abort());
  byId("clear").addEventListener("click", () => {
    asking?.abort();
    messages = [];
    log.replaceChildren();
  });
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
