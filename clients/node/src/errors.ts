/** A failure whose message is meant for people: it names the cause, and needs no stack trace. */
export class ArenaError extends Error {
  override name = "ArenaError";
}

/** The agent chose an action that cannot be sent, or that the server refused. */
export class WrongAction extends ArenaError {
  override name = "WrongAction";
}
