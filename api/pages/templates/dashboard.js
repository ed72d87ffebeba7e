const POLL_MS = 2000;
const PATIENCE_MS = 8000;

const $ = (selector) => document.querySelector(selector);

// A new key ends the wait at once. With no `ms`, only a new key does.
let wake = () => {};
function pause(ms) {
  return new Promise((resolve) => {
    wake = resolve;
    if (ms) setTimeout(resolve, ms);
  });
}

// Paths are relative, so that the page works under a proxy's prefix.
function ask(path, options = {}) {
  const key = sessionStorage.getItem("key");
  // A header holds bytes, and the server compares them with the key's UTF-8.
  const bytes = key && String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "Content-Type": "application/json" };
  if (bytes) headers.Authorization = `Bearer ${bytes}`;
  return fetch(path, { ...options, headers });
}

let heardAt = null;

// `health` is the server's own, and is known only while it answers.
function showConnection(words, { health = "", problem = "" } = {}) {
  $("#connection").textContent = words;
  $("#connection").className = `state ${problem ? "failed" : health}`;
  const age = heardAt ? ` The figures below are from ${heardAt.toLocaleTimeString()}.` : "";
  $("#lost").textContent = `${problem} Trying again.${age}`;
  $("#lost").hidden = !problem;
  $("#live").classList.toggle("stale", !health);
}

function replace(old, fresh) {
  const { scrollTop } = old;
  old.replaceWith(fresh);
  fresh.scrollTop = scrollTop;
}

function localTime(iso) {
  const date = new Date(iso);
  const today = date.toDateString() === new Date().toDateString();
  return today ? date.toLocaleTimeString() : date.toLocaleString();
}

// The server escapes all that it renders. Unchanged parts stay, and with them any selected text.
function showFigures(html) {
  const fresh = Object.assign(document.createElement("template"), { innerHTML: html }).content;
  for (const time of fresh.querySelectorAll("time")) time.textContent = localTime(time.dateTime);
  const [parts, old] = [[...fresh.children], [...$("#live").children]];
  if (parts.length !== old.length) $("#live").replaceChildren(fresh);
  else parts.forEach((part, i) => part.isEqualNode(old[i]) || replace(old[i], part));
  document.title = $("h1").textContent;
  const names = [...document.querySelectorAll("[data-model]")].map((row) => row.dataset.model);
  const choice = $("#try form").model;
  if (choice.length !== names.length) choice.replaceChildren(...names.map((n) => new Option(n, n)));
  choice.hidden = !names.length;
}

function askForKey() {
  $("#refused").hidden = !sessionStorage.getItem("key");
  $("#live").replaceChildren();
  [$("#unlock").hidden, $("#try").hidden, heardAt] = [false, true, null];
  showConnection("locked");
  $("#unlock form").key.select();
}

// The form stays open while the server is down, and takes a key at any time.
$("#unlock form").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", event.target.key.value.trim());
  $("#refused").hidden = true;
  wake();
};

async function watch() {
  for (;;) {
    try {
      const key = sessionStorage.getItem("key");
      const response = await ask("dashboard", { signal: AbortSignal.timeout(PATIENCE_MS) });
      if (response.status === 401) {
        if (key !== sessionStorage.getItem("key")) continue; // the answer is to an older key
        askForKey();
        await pause();
        continue;
      }
      if (response.ok) {
        showFigures(await response.text());
        [$("#unlock").hidden, $("#try").hidden, heardAt] = [true, false, new Date()];
        showConnection($("#health").textContent, { health: $("#health").value });
      } else {
        showConnection("no figures", { problem: `The server answers with status ${response.status}.` });
      }
    } catch {
      showConnection("connection lost", { problem: "The server does not answer." });
    }
    await pause(POLL_MS);
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("The answer broke off.");
}

async function generate(form, signal) {
  const [chat, content] = [form.mode.value === "chat", form.prompt.value];
  const body = JSON.stringify({
    ...(chat ? { messages: [{ role: "user", content }] } : { prompt: content }),
    model: form.model.value || undefined,
    max_tokens: form.tokens.valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  });
  const sentAt = performance.now();
  const route = chat ? "v1/chat/completions" : "v1/completions";
  const response = await ask(route, { method: "POST", body, signal });
  if (!response.ok) {
    const refusal = await response.json().catch(() => null);
    throw new Error(refusal?.error?.message ?? `Status ${response.status}.`);
  }
  let firstAt, tokens, cut;
  for await (const { error, usage, choices } of events(response)) {
    if (error) throw new Error(error.message);
    const { text, delta, finish_reason } = choices[0] ?? {};
    const [said, thought] = [text ?? delta?.content, delta?.reasoning_content ?? delta?.reasoning];
    if (said) $("#answer").append(said);
    if (thought) $("#reasoning").append(thought);
    if (said || thought) firstAt ??= performance.now();
    cut ||= finish_reason === "length";
    tokens = usage?.completion_tokens;
  }
  const seconds = (at) => ((at - sentAt) / 1000).toFixed(2);
  const first = firstAt && tokens > 1 ? `, the first after ${seconds(firstAt)} s` : "";
  const timing = `${tokens} ${tokens === 1 ? "token" : "tokens"} in ${seconds(performance.now())} s${first}`;
  return `${cut ? "Cut off at the limit: " : ""}${timing}, as this browser saw it.`;
}

$("#try form").onsubmit = async (event) => {
  event.preventDefault();
  const [form, stopper] = [event.target, new AbortController()];
  for (const id of ["#reasoning", "#answer", "#outcome"]) $(id).replaceChildren();
  $("#outcome").classList.remove("failed");
  form.stop.onclick = () => stopper.abort();
  [form.send.disabled, form.stop.hidden] = [true, false];
  try {
    $("#outcome").textContent = await generate(form, stopper.signal);
  } catch (error) {
    const problem = error instanceof TypeError ? "The connection failed." : error.message;
    $("#outcome").textContent = stopper.signal.aborted ? "Stopped." : problem;
    $("#outcome").classList.toggle("failed", !stopper.signal.aborted);
  }
  [form.send.disabled, form.stop.hidden] = [false, true];
};

$("#try textarea").onkeydown = ({ key, ctrlKey, metaKey, target }) => {
  if (key === "Enter" && (ctrlKey || metaKey)) target.form.send.click();
};

watch();
