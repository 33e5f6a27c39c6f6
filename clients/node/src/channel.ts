/** How a server is reached: the channel's options, TLS, and why a first attempt failed. */

import { X509Certificate } from "node:crypto";
import { readFileSync } from "node:fs";
import { isIP } from "node:net";
import { checkServerIdentity, createSecureContext } from "node:tls";
import * as grpc from "@grpc/grpc-js";
import { ArenaError } from "./errors.js";

export const DEFAULT_SERVER = "127.0.0.1:50051";

const KEEPALIVE_MS = 10_000;
const KEEPALIVE_TIMEOUT_MS = 20_000;
const LOOPBACK = /^(localhost|127(\.\d+){3}|\[::1\])(:\d+)?$/i;

export class Channels {
  readonly #credentials: grpc.ChannelCredentials;
  readonly #options: grpc.ChannelOptions;

  /** With `tlsCa`, over TLS, to a server whose certificate that file vouches for. */
  constructor(
    readonly server: string,
    private readonly tlsCa?: string,
  ) {
    const host = server.replace(/:\d+$/, "").replace(/^\[(.*)\]$/, "$1");
    this.#credentials = tlsCa ? trusting(tlsCa, host) : grpc.credentials.createInsecure();
    this.#options = {
      "grpc.keepalive_time_ms": KEEPALIVE_MS,
      "grpc.keepalive_timeout_ms": KEEPALIVE_TIMEOUT_MS,
      "grpc.enable_http_proxy": LOOPBACK.test(server) ? 0 : 1,
      // A shared pool would hand a rejoin the connection that has just failed, and its backoff.
      "grpc.use_local_subchannel_pool": 1,
      "grpc.enable_retries": 0,
      // grpc-js greets the server by its host, and Node objects to a bare IP address there.
      ...(isIP(host) && { "grpc.ssl_target_name_override": `${host}.` }),
    };
  }

  open(): grpc.Client {
    return new grpc.Client(this.server, this.#credentials, this.#options);
  }

  /** `detail` is gRPC's account of a call that the server never took. */
  whyUnreachable(detail: string): string {
    const server = `the server at ${this.server}`;
    const cause = /Last error: (?:Error: )?(.*)\. Resolution note/s.exec(detail)?.[1] ?? detail;
    if (this.tlsCa && /wrong version|before secure TLS|ECONNRESET/i.test(cause)) {
      return `${server} does not answer in TLS. Leave out MARL_TLS_CA.`;
    }
    if (this.tlsCa && /ALTNAME_INVALID/.test(cause)) {
      return `${server} has a certificate for another host name`;
    }
    if (this.tlsCa && /certificate/i.test(cause)) {
      return `${server} has no certificate that ${this.tlsCa} vouches for: ${cause}`;
    }
    if (!this.tlsCa && /ECONNRESET|EPIPE|Failed to connect/.test(cause)) {
      return `${server} hangs up. If it uses TLS, set MARL_TLS_CA.`;
    }
    return `no server answers at ${this.server}: ${cause}`;
  }
}

function trusting(path: string, host: string): grpc.ChannelCredentials {
  // A partial chain lets the server's own certificate vouch for it, whoever signed that.
  const context = createSecureContext({ ca: readCertificates(path), allowPartialTrustChain: true });
  return grpc.credentials.createFromSecureContext(context, {
    rejectUnauthorized: true, // Whatever NODE_TLS_REJECT_UNAUTHORIZED says.
    checkServerIdentity: (_, certificate) => checkServerIdentity(host, certificate),
  });
}

function readCertificates(path: string): Buffer {
  let pem: Buffer;
  try {
    pem = readFileSync(path);
  } catch (error) {
    throw new ArenaError(`cannot read the certificate ${path}: ${(error as Error).message}`);
  }
  try {
    new X509Certificate(pem.toString()); // TLS would take any bytes, and then blame the server.
  } catch {
    throw new ArenaError(`${path} holds no certificate in PEM form`);
  }
  return pem;
}
