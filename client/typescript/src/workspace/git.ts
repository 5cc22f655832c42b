// Runs the host's git, and reads a repository's settings.
import { isUtf8 } from "node:buffer";
import { basename, resolve } from "node:path";
import { IoError, UnsupportedError } from "../errors.js";
import { findProgram, runProgram } from "../programs.js";
import { bufferOf, quote, type Raw, rawOf, readNamedFile, realPath } from "./folders.js";

const ISOLATED = {
  GIT_CONFIG_NOSYSTEM: "1",
  GIT_CONFIG_GLOBAL: "/dev/null",
  GIT_LITERAL_PATHSPECS: "1",
  GIT_NO_REPLACE_OBJECTS: "1",
};
const FOR_FILES = ["core.autocrlf", "core.eol", "core.filemode", "core.symlinks", "core.ignorecase"];
const URLS = ["remote.*.url", "branch.*.remote", "submodule.*.url"];
const FOR_REMOTES = [...URLS, "remote.*.fetch", "remote.*.promisor", "branch.*.merge"];
FOR_REMOTES.push("submodule.active", "submodule.*.active", "submodule.*.ignore");

/** Git finds the user's configuration with it, and no other repository than the one that it is shown. */
export function usersEnvironment(): NodeJS.ProcessEnv {
  return Object.fromEntries(Object.entries(process.env).filter(([name]) => !/^GIT_(?!CONFIG_)/.test(name)));
}

function argumentOf(raw: Raw): string {
  const bytes = bufferOf(raw);
  if (!isUtf8(bytes))
    throw new UnsupportedError(`Node cannot give ${quote(raw)} to git, as it is not UTF-8; rename it`);
  return bytes.toString();
}

interface GitOptions {
  input?: Raw;
  /** Otherwise git sees only PATH of this process's variables, and none of the user's configuration. */
  asUser?: boolean;
  signal?: AbortSignal;
}

export async function git(folder: Raw, words: Raw[], { input = "", asUser, signal }: GitOptions = {}): Promise<Raw> {
  const program = findProgram("git");
  if (!program) {
    throw new UnsupportedError(
      'that needs the program git; install it, or give ignored: true, exclude: [".git"] to send every file and no history',
    );
  }
  const env = asUser ? usersEnvironment() : { ...ISOLATED, PATH: process.env.PATH };
  const options = { cwd: argumentOf(folder), env, input: bufferOf(input), signal };
  const { ok, stdout, stderr } = await runProgram([program, ...words.map(argumentOf)], options);
  if (!ok) throw new IoError(`git failed: ${JSON.stringify(stderr.slice(-4096).trim())}`);
  return stdout.toString("latin1");
}

/** Splits what git has ended with `end`. */
export const records = (output: Raw, end: string): Raw[] =>
  output ? (output.endsWith(end) ? output.slice(0, -1) : output).split(end) : [];

/** With no user, password or query. Undefined, if it has a form in which those cannot be told from the rest. */
function withoutCredentials(url: Raw): Raw | undefined {
  const [, scheme = "", user, place = "", rest = ""] = /^([^:]*:\/\/)?([^/]*@)?([^?#]*)(.*)$/s.exec(url) ?? [];
  if ((place + rest).includes("@") || /^[^:]*::/.test(url)) return undefined; // the last is a helper's command line
  return scheme + (user === "git@" ? user : "") + place;
}

const inQuotes = (text: Raw) => `"${text.replace(/["\\]/g, "\\$&").replaceAll("\n", "\\n")}"`;

interface Setting {
  /** The repository's, and not the user's or the system's. */
  isOwn: boolean;
  key: Raw;
  value: Raw;
}

/** A repository's settings, the user's, the system's, and all that they include. Reading them runs nothing. */
export class Config {
  readonly #settings: Setting[] = [];
  readonly #last = new Map<Raw, Setting>();
  #gitFolder = "";

  static async of(gitFolder: Raw): Promise<Config> {
    const config = new Config();
    config.#gitFolder = gitFolder;
    const fields = records(await config.#ask("--list", "--show-scope"), "\0");
    for (let at = 0; at < fields.length; at += 2) {
      const [, key = "", value = "true"] = /^([^\n]*)(?:\n(.*))?$/s.exec(fields[at + 1]!) ?? [];
      const setting = { isOwn: !["system", "global", "command"].includes(fields[at]!), key, value };
      config.#settings.push(setting);
      config.#last.set(key, setting);
    }
    return config;
  }

  /** Git does not ask who owns a folder that is named. */
  #ask(...words: Raw[]): Promise<Raw> {
    return git("/", ["--git-dir", this.#gitFolder, "config", "-z", ...words], { asUser: true });
  }

  get(key: Raw): Raw {
    return this.#last.get(key)?.value ?? "";
  }

  isOn(key: Raw): boolean {
    return !["", "false", "no", "off", "0"].includes(this.get(key).toLowerCase());
  }

  get isPartialClone(): boolean {
    return this.#settings.some(({ key }) => key.endsWith(".promisor") || key === "extensions.partialclone");
  }

  get usesSha256(): boolean {
    return this.get("extensions.objectformat") === "sha256";
  }

  /** The file that `key` names, and whether it may be sent: a repository could name a private key. */
  async file(key: Raw, usual: Raw, workTree: Raw): Promise<{ text: Raw; mayBeSent: boolean }> {
    const setting = this.#last.get(key);
    const home = rawOf(process.env.XDG_CONFIG_HOME || `${process.env.HOME ?? ""}/.config`);
    let path = setting?.value ?? `${home}/git/${usual}`;
    if (setting && /^[~%]/.test(path)) path = (await this.#ask("--type=path", key)).slice(0, -1);
    const real = realPath(resolve(workTree, path)) ?? "";
    return {
      text: readNamedFile(real),
      mayBeSent: !setting?.isOwn || /ignore|exclude|attributes/.test(basename(real)),
    };
  }

  /** The lines of a configuration file for how objects are named. */
  format(): Raw {
    const version = `[core]\n\trepositoryformatversion = ${this.usesSha256 ? 1 : 0}\n`;
    return version + (this.usesSha256 ? "[extensions]\n\tobjectformat = sha256\n" : "");
  }

  /** Those for how files are compared and who commits, and with `remotes` for where branches are from. */
  forSandbox(remotes: boolean): Raw {
    let text = "";
    for (const { isOwn, key, value: given } of this.#settings) {
      const [, section, subsection, name] = /^([^.]*)(?:\.(.*))?\.([^.]*)$/s.exec(key) ?? [];
      const kind = subsection === undefined ? key : `${section}.*.${name}`;
      const ofRemotes = remotes && FOR_REMOTES.includes(kind) && !subsection?.includes(":"); // a name can be a URL too
      const isAllowed =
        FOR_FILES.includes(kind) || (isOwn && (ofRemotes || ["user.name", "user.email"].includes(kind)));
      const value = URLS.includes(kind) ? withoutCredentials(given) : given;
      if (!isAllowed || value === undefined) continue;
      const title = subsection === undefined ? section : `${section} ${inQuotes(subsection)}`;
      text += `[${title}]\n\t${name} = ${inQuotes(value)}\n`;
    }
    return text;
  }
}
