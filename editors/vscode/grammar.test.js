// Runs the grammar through the tokenizer that VS Code itself uses.
const assert = require("node:assert");
const fs = require("node:fs");
const path = require("node:path");
const { test } = require("node:test");
const oniguruma = require("vscode-oniguruma");
const textmate = require("vscode-textmate");

const read = (...parts) => fs.readFileSync(path.join(__dirname, "../..", ...parts), "utf8");
const wasm = fs.readFileSync(require.resolve("vscode-oniguruma/release/onig.wasm"));
const grammar = new textmate.Registry({
  onigLib: oniguruma.loadWASM(wasm).then(() => oniguruma),
  loadGrammar: async () => JSON.parse(read("grammar/netdsl.tmLanguage.json")),
}).loadGrammar("source.netdsl");

/** The innermost scope of each piece of text, and how many constructs are open at the end. */
async function tokenize(text) {
  const scopes = new Map();
  let stack = textmate.INITIAL;
  for (const line of text.split("\n")) {
    const { tokens, ruleStack } = (await grammar).tokenizeLine(line, stack);
    for (const token of tokens) {
      scopes.set(line.slice(token.startIndex, token.endIndex).trim(), token.scopes.at(-1));
    }
    stack = ruleStack;
  }
  return { scopes, open: stack.depth - 1 };
}

const CASES = [
  ["input ids: int64[B, T]", { input: "storage.type", int64: "support.type", B: "entity.name.type" }],
  ["output: [B, 10]", { output: "storage.type", 10: "constant.numeric" }],
  ["output features", { output: "storage.type", features: "variable.other" }],
  ["output = linear(1)", { output: "source", linear: "entity.name.function" }],
  ["param größe = 1e-5  # why", { größe: "variable.other", "1e-5": "constant.numeric", "# why": "comment" }],
  ["dtype: bfloat16", { dtype: "storage.type", bfloat16: "support.type" }],
  ['weights hub: {\n"a#b": f("c"),\n}', { weights: "storage.type", "a#b": "string", f: "entity.name" }],
  ['config: {"a": default(b, 1)}', { config: "storage.type", default: "entity.name" }],
  ["def f(\n    input: [B],\n):", { def: "storage.type", f: "entity.name.function", "input:": "source" }],
  ["swiglu@1(96, bias=True)", { "@1": "constant.other", bias: "variable.parameter", True: "constant" }],
  ["for _ in range(n1): a @ b", { for: "keyword.control", range: "support.function", "@": "keyword" }],
  ['x = "never closed\nrelu()', { relu: "entity.name.function" }],
  ['"""one\nrelu()"""', { "relu()": "string" }],
];

for (const [text, expected] of CASES) {
  test(JSON.stringify(text), async () => {
    const { scopes } = await tokenize(text);
    for (const [piece, scope] of Object.entries(expected)) {
      assert.ok(scopes.get(piece)?.startsWith(scope), `${piece} is ${scopes.get(piece)}, not ${scope}`);
    }
  });
}

test("every example ends with nothing left open", async () => {
  for (const name of fs.readdirSync(path.join(__dirname, "../../examples"))) {
    if (name.endsWith(".net")) {
      assert.strictEqual((await tokenize(read("examples", name))).open, 0, name);
    }
  }
});
