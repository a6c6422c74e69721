const os = require("node:os");
const vscode = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

async function start() {
  // Both settings have the scope "machine", so a workspace cannot choose what runs.
  const settings = vscode.workspace.getConfiguration("netdsl");
  const command = settings.get("path");
  const args = ["lsp", ...settings.get("plugins").map((file) => `--plugin=${file}`)];
  // Nor can it supply the program: Windows looks for that in the working folder first.
  const server = { command, args, options: { cwd: os.homedir() } };
  const documentSelector = ["file", "untitled"].map((scheme) => ({ scheme, language: "netdsl" }));
  client = new LanguageClient("netdsl", "netdsl", server, { documentSelector });
  try {
    await client.start();
  } catch {
    vscode.window.showErrorMessage(
      `"${command} lsp" did not start. Install netdsl with its lsp extra, and set netdsl.path to it.`,
    );
  }
}

async function deactivate() {
  if (client?.isRunning()) {
    await client.stop();
  }
}

function activate(context) {
  const restarting = vscode.workspace.onDidChangeConfiguration(async (change) => {
    if (change.affectsConfiguration("netdsl.path") || change.affectsConfiguration("netdsl.plugins")) {
      await deactivate();
      await start();
    }
  });
  context.subscriptions.push(restarting);
  return start();
}

module.exports = { activate, deactivate };
