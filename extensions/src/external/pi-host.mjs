// Runs one extension written for Pi, and adapts it to agentd's protocol. The only argument is the extension's path.

import { execFile, spawnSync } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import nodeModule from "node:module";
import { dirname } from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath, pathToFileURL } from "node:url";

/** @typedef {Record<string, any>} Data */

const path = process.argv[1];
const writeStdout = process.stdout.write.bind(process.stdout);
// stdout carries the protocol, so an extension's own output is redirected to stderr.
process.stdout.write = process.stderr.write.bind(process.stderr);

/** The agentd hook that each Pi event requires. @type {Record<string, string>} */
const HOOKS = {
  session_start: "event",
  session_shutdown: "shutdown",
  session_compact: "event",
  input: "input",
  before_agent_start: "step",
  agent_start: "step",
  turn_start: "step",
  turn_end: "step",
  agent_end: "step",
  agent_settled: "step",
  before_provider_request: "request",
  tool_call: "gate",
  tool_result: "result",
  tool_execution_start: "event",
  tool_execution_end: "event",
};

/** @type {Map<string, Data>} */ const tools = new Map();
/** @type {Map<string, Data>} */ const commands = new Map();
/** @type {Map<string, Function[]>} */ const handlers = new Map();
/** @type {Map<number, (response: Data) => void>} */ const pendingRequests = new Map();
/** @type {Map<number, AbortController>} */ const abortControllers = new Map();
/** @type {Data} */ let session = {};
/** @type {Data[]} */ let otherTools = [];
/** @type {Data[]} */ let entries = [];
/** The running prompt and its current step. @type {Data | undefined} */ let run;
let nextId = 1;
let isLoaded = false;
let systemPrompt = "";
let lastCallId = "";
/** Serializes events, so that they reach the extension in order and before any later hook. @type {Promise<unknown>} */
let eventQueue = Promise.resolve();

/** Replaces lone surrogates, which strict JSON parsers reject. @param {string} _ @param {unknown} value */
const toWellFormedValue = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);
/** @param {Data} message */
const writeMessage = (message) => void writeStdout(`${JSON.stringify({ jsonrpc: "2.0", ...message }, toWellFormedValue)}\n`);
/** @param {string} method @param {Data} params */
const sendNotification = (method, params) => writeMessage({ method, params });
/** @param {any} error */
const reportWarning = (error) => sendNotification("notice", { text: `${path}: ${error?.message ?? error}`, warning: true });
/** @param {string} name */
const toAgentdToolName = (name) => (name === "ipython" ? "python" : name);
/** @param {string} name */
const createUnsupportedError = (name) => new Error(`${name} is not supported by agentd; see docs/extensions.md`);
/** @param {string} text */
const toTextParts = (text) => [{ type: "text", text }];
/** @param {string | Data[]} content */
const extractText = (content) =>
  typeof content === "string" ? content : content.flatMap((part) => part.text ?? []).join("\n");

/** @param {string} method @param {Data} params @returns {Promise<any>} */
function sendRequest(method, params) {
  return new Promise((resolve, reject) => {
    pendingRequests.set(nextId, ({ result, error }) => (error ? reject(new Error(error.message)) : resolve(result)));
    writeMessage({ id: nextId++, method, params });
  });
}

/** Wraps `members` so that reading a missing property throws an error that names it.
 * @param {string} name @param {Data} members */
function createStrictProxy(name, members) {
  return new Proxy(members, {
    get(target, key) {
      if (typeof key === "symbol" || key in target || key === "then" || key === "toJSON") return Reflect.get(target, key);
      throw createUnsupportedError(`${name}.${key}`);
    },
  });
}

/** @param {string} text @param {string[] | undefined} choices @param {Data} [options] */
async function askUser(text, choices, options = {}) {
  for (const [name, value] of Object.entries(options)) if (value) throw createUnsupportedError(`A dialog's ${name}`);
  return (await sendRequest("ask", { text, choices })) ?? undefined;
}

/** @param {AbortSignal} [signal] */
function createContext(signal) {
  const [provider, ...id] = session.model?.split("/") ?? [];
  return createStrictProxy("ctx", {
    cwd: session.cwd,
    model: provider && { provider, id: id.join("/"), name: id.join("/") },
    hasUI: session.canAsk,
    signal,
    isIdle: () => session.isIdle,
    async waitForIdle() {
      await sendRequest("waitForIdle", {});
      await eventQueue;
    },
    getSystemPrompt: () => systemPrompt,
    sessionManager: createStrictProxy("ctx.sessionManager", {
      getEntries: () => [...entries],
      getBranch: () => [...entries],
    }),
    ui: createStrictProxy("ctx.ui", {
      /** @param {string} text @param {string} [level] */
      notify: (text, level = "info") => sendNotification("notice", { text: String(text), warning: level !== "info" }),
      /** @param {string} title @param {string} [text] @param {Data} [options] */
      confirm: async (title, text = "", options) =>
        (await askUser(`${title}\n${text}`.trim(), ["Yes", "No"], options)) === "Yes",
      select: askUser,
      /** @param {string} title @param {string} [_placeholder] @param {Data} [options] */
      input: (title, _placeholder, options) => askUser(title, undefined, options),
    }),
  });
}

function buildRegistration() {
  const hooks = new Set(["event", ...handlers.keys().map((event) => HOOKS[event])]);
  return {
    version: 1,
    tools: [...tools].map(([name, { description = "", parameters }]) => ({ name, description, parameters })),
    commands: [...commands].map(([name, { description }]) => ({ name, description })),
    hooks: [...hooks],
  };
}

function updateRegistration() {
  if (isLoaded) sendNotification("register", buildRegistration());
}

/** @param {string | Data[]} content @param {Data} options */
function sendUserMessage(content, options = {}) {
  if (typeof content !== "string" && content.some((part) => part.type !== "text")) {
    throw createUnsupportedError("An image in a message");
  }
  session.isIdle = false;
  sendNotification("send", { text: extractText(content), followUp: options.deliverAs === "followUp" });
}

/** @param {Data} message @param {Data} options */
function sendMessage({ content, display }, options = {}) {
  if (options.triggerTurn) return sendUserMessage(content, options);
  sendNotification("context", { text: extractText(content) });
  if (display) sendNotification("notice", { text: extractText(content) });
}

const pi = createStrictProxy("pi", {
  /** @param {string} event @param {Function} handler */
  on(event, handler) {
    if (!HOOKS[event]) throw createUnsupportedError(`The event ${event}`);
    handlers.set(event, [...(handlers.get(event) ?? []), handler]);
    updateRegistration();
  },
  /** @param {Data} tool */
  registerTool(tool) {
    tools.set(toAgentdToolName(tool.name), tool);
    updateRegistration();
  },
  /** @param {string} name @param {Data} command */
  registerCommand(name, command) {
    commands.set(name, command);
    updateRegistration();
  },
  getAllTools: () => [...otherTools.filter(({ name }) => !tools.has(name)), ...buildRegistration().tools],
  getActiveTools: () => [...session.activeTools],
  /** @param {string[]} names */
  setActiveTools(names) {
    session.activeTools = names.map(toAgentdToolName);
    sendNotification("setActiveTools", { names: session.activeTools });
  },
  sendUserMessage,
  sendMessage,
  /** @param {string} customType @param {unknown} data */
  appendEntry(customType, data) {
    const value = { type: "custom", id: String(entries.length), timestamp: new Date().toISOString(), customType, data };
    entries.push(value);
    sendNotification("save", { key: value.id, value });
  },
  /** @param {string} program @param {string[]} args @param {Data} options */
  exec: (program, args, options = {}) =>
    new Promise((resolve) => {
      execFile(program, args, { cwd: session.cwd, maxBuffer: 256 << 20, ...options }, (error, stdout, stderr) =>
        resolve({ stdout, stderr, code: error ? Number(error.code) || 1 : 0, killed: error?.killed ?? false }),
      );
    }),
});

/** Calls each handler of `type` in order, until `handleResult` returns a truthy value for a handler's result.
 * @param {string} type @param {Data} event @param {(result: Data) => unknown} [handleResult] */
async function emitEvent(type, event, handleResult) {
  event.type = type;
  for (const handler of handlers.get(type) ?? []) {
    try {
      const result = await handler(event, createContext());
      if (result && handleResult?.(result)) return;
    } catch (error) {
      if (type === "tool_call") throw error;
      reportWarning(error);
    }
  }
}

/** @param {Data} result */
function toToolOutput({ content, details, isError, terminate }) {
  if (terminate) reportWarning(createUnsupportedError("A result's terminate"));
  if (content === undefined) throw new Error("A tool must return { content: [...] }");
  /** @type {Data[] | undefined} */
  const images = content?.filter((/** @type {Data} */ part) => part.type === "image");
  const encoded = images?.length ? images.map(({ mimeType, data }) => ({ mediaType: mimeType, data })) : undefined;
  return { text: content && extractText(content), images: encoded, details, isError };
}

async function endStep() {
  const step = run?.step;
  if (run) run.step = undefined;
  if (step) await emitEvent("turn_end", step);
}

/** @param {Data} entry */
async function handleEvent(entry) {
  const timestamp = Date.parse(entry.time);
  if (entry.type === "assistant" && run?.step) {
    run.step.message = { role: "assistant", content: entry.content, model: entry.model, usage: entry.usage, timestamp };
    run.messages.push(run.step.message);
  } else if (entry.type === "toolStart") {
    const { id, name, arguments: args } = entry.call;
    lastCallId = id;
    await emitEvent("tool_execution_start", { toolCallId: id, toolName: name, args });
  } else if (entry.type === "toolResult") {
    const { callId: toolCallId, name: toolName, isError, details } = entry;
    const message = { role: "toolResult", toolCallId, toolName, content: toTextParts(entry.text), details, isError, timestamp };
    run?.step?.toolResults.push(message);
    run?.messages.push(message);
    await emitEvent("tool_execution_end", { toolCallId, toolName, result: { content: message.content, details }, isError });
  } else if (entry.type === "turnEnd" && run && entry.prompts.includes(run.id)) {
    await endStep();
    const { messages } = run;
    run = undefined;
    await emitEvent("agent_end", { messages });
    await emitEvent("agent_settled", {});
  } else if (entry.type === "reset") {
    entries = [];
    await emitEvent("session_start", { reason: "new" });
  } else if (entry.type === "compaction") {
    await emitEvent("session_compact", { compactionEntry: { summary: entry.summary, tokensBefore: entry.tokensBefore } });
  }
}

/** Returns the `file:line: ` prefix of a syntax error. For JavaScript, Node reports the line only under `--check`.
 * @param {Error} error */
function formatErrorLocation({ stack = "" }) {
  const checkSyntax = () => (path.endsWith("js") ? String(spawnSync(process.execPath, ["--check", path]).stderr) : "");
  const location = /^.+:\d+(?=\n)/.exec(stack.startsWith("file:") ? stack : checkSyntax());
  return location ? `${location[0].replace("file://", "")}: ` : "";
}

async function loadExtension() {
  if (!nodeModule.registerHooks) {
    throw new Error(`it needs Node 26 or later, and this is ${process.version}; start a session with a newer one on PATH`);
  }
  nodeModule.registerHooks({
    resolve(requestedSpecifier, context, next) {
      if (/@earendil-works\/[^/]+\/dist\//.test(context.parentURL ?? "")) return next(requestedSpecifier, context);
      // Pi also resolves its packages by their former names, and exports TypeBox's `Type` from pi-ai.
      const specifier = requestedSpecifier
        .replace(/^@mariozechner\/pi-/, "@earendil-works/pi-")
        .replace(/^@sinclair\/typebox/, "typebox");
      if (specifier === "@earendil-works/pi-ai") {
        const [ai, typebox] = [`${specifier}/compat`, "typebox"].map((name) => JSON.stringify(next(name, context).url));
        const source = `export * from ${ai}; export { Type } from ${typebox};`;
        return { url: `data:text/javascript,${encodeURIComponent(source)}`, shortCircuit: true };
      }
      // Pi also resolves `./a.js` and `./a` to `./a.ts`.
      const typescriptUrl =
        specifier.startsWith(".") &&
        context.parentURL?.endsWith("ts") &&
        new URL(specifier.replace(/(\.js)?$/, ".ts"), context.parentURL);
      return next(typescriptUrl && existsSync(typescriptUrl) ? typescriptUrl.href : specifier, context);
    },
    // Node does not strip types from files under node_modules, so this hook does.
    load(url, context, next) {
      if (!/^file:.*\.m?ts$/.test(url)) return next(url, context);
      const source = nodeModule.stripTypeScriptTypes(readFileSync(fileURLToPath(url), "utf8"), { sourceUrl: url });
      return { format: "module", source, shortCircuit: true };
    },
  });
  const loaded = await import(pathToFileURL(path).href).catch((error) => {
    if (error instanceof SyntaxError) throw new Error(`${formatErrorLocation(error)}${error.message}`);
    const missing = /Cannot find package '([^']+)'/.exec(error.message)?.[1];
    throw missing ? new Error(`it imports ${missing}; run \`npm install ${missing}\` in ${dirname(path)}`) : error;
  });
  if (typeof loaded.default !== "function") throw new Error("its default export must be a function");
  await loaded.default(pi);
}

/** @type {Record<string, (params: Data, signal: AbortSignal) => Promise<unknown>>} */
const methods = {
  async initialize({ reason, state, tools: sessionTools }) {
    otherTools = sessionTools;
    entries = Object.values(state);
    await loadExtension();
    session.activeTools.push(...tools.keys());
    const started = emitEvent("session_start", { reason: reason === "reload" ? reason : "startup" });
    // A handler may wait for the user, who can answer only after the session has started.
    await Promise.race([started, new Promise((resolve) => setTimeout(resolve, 1000))]);
    isLoaded = true;
    return buildRegistration();
  },
  async tool({ name, arguments: input }, signal) {
    try {
      return toToolOutput(await tools.get(name)?.execute(lastCallId, input, signal, () => {}, createContext(signal)));
    } catch (error) {
      return { text: error instanceof Error ? error.message : String(error), isError: true };
    }
  },
  command: async ({ name, arguments: text }, signal) =>
    void (await commands.get(name)?.handler(text, createContext(signal))),
  async input({ text, origin }) {
    /** @type {Data} */ const event = { text, source: { person: "interactive", agent: "extension" }[String(origin.kind)] ?? "rpc" };
    await emitEvent("input", event, (result) => {
      if (result.action === "transform") event.text = result.text;
      return (event.handled = result.action === "handled");
    });
    return { text: event.text, handled: event.handled };
  },
  async step({ system, turn, prompt }) {
    await endStep();
    if (!run || run.id !== turn) {
      const event = { prompt, systemPrompt: system };
      await emitEvent("before_agent_start", createStrictProxy("event", event), (result) => {
        event.systemPrompt = result.systemPrompt ?? event.systemPrompt;
        if (result.message) sendMessage(result.message);
      });
      const systemOverride = event.systemPrompt === system ? undefined : event.systemPrompt;
      run = { id: turn, steps: 0, system: systemOverride, messages: [{ role: "user", content: toTextParts(prompt ?? "") }] };
      systemPrompt = event.systemPrompt;
      await emitEvent("agent_start", {});
    }
    run.step = { turnIndex: run.steps++, toolResults: [] };
    await emitEvent("turn_start", { turnIndex: run.step.turnIndex, timestamp: Date.now() });
    return { system: run.system };
  },
  async gate({ call: { id, name, arguments: input } }) {
    const before = JSON.stringify(input);
    /** @type {string | undefined} */ let block;
    await emitEvent("tool_call", { toolCallId: id, toolName: name, input }, (result) => {
      return (block = result.block ? (result.reason ?? "An extension blocked this call.") : undefined);
    });
    if (!block && JSON.stringify(input) !== before) throw createUnsupportedError("Changing a call's input");
    return { block };
  },
  async result({ call: { id, name, arguments: input }, text, isError, details }) {
    const event = { toolCallId: id, toolName: name, input, content: toTextParts(text), details, isError };
    await emitEvent("tool_result", event, (result) => void Object.assign(event, result));
    return toToolOutput(event);
  },
  shutdown: () => emitEvent("session_shutdown", { reason: "quit" }),
};

/** @param {Data} message */
async function handleMessage({ id, method, params, ...response }) {
  if (!method) {
    pendingRequests.get(id)?.(response);
    pendingRequests.delete(id);
    return;
  }
  if (method === "cancel") return abortControllers.get(params.id)?.abort();
  if (method === "event" && params.type === "status") return void (session.isIdle = params.isIdle);
  if (method === "event") return void (eventQueue = eventQueue.then(() => handleEvent(params)).catch(reportWarning));
  if (method === "request") {
    const rejectReplacement = () => reportWarning(createUnsupportedError("Replacing a provider request"));
    const event = { payload: params.body };
    eventQueue = eventQueue.then(() => emitEvent("before_provider_request", event, rejectReplacement));
    return;
  }
  const controller = new AbortController();
  abortControllers.set(id, controller);
  session = params.session ?? session;
  try {
    await eventQueue;
    writeMessage({ id, result: (await methods[method](params, controller.signal)) ?? null });
  } catch (error) {
    writeMessage({ id, error: { code: -32000, message: error instanceof Error ? error.message : String(error) } });
  }
  abortControllers.delete(id);
}

process.on("unhandledRejection", reportWarning);
createInterface({ input: process.stdin })
  .on("line", (line) => handleMessage(JSON.parse(line)))
  .on("close", () => process.exit());
