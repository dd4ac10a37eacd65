// The types of the broker's replies, as far as the dashboard reads them. Only the type checker loads this file.

/**
 * @typedef {{payload?: string, payloadBase64?: string, size?: number}} Payload `size` is there if the payload is cut
 * @typedef {Payload & {offset?: number, time: string | null, topic: string, qos: number}} Message
 * @typedef {Message & {offset: number, time: string}} Stored
 * @typedef {{time: string, count: number, min: number, max: number, mean: number, last: number}} Step
 * @typedef {{kind: "client" | "group" | "bridge", name: string, lag: number}} Holder
 * @typedef {{time: string, user: string | null, admin: boolean, furthestBehind?: Holder}} Status
 *
 * @typedef {{filter: string, qos: number, cursor: number | null, pending?: number, lag?: number}} Subscription
 * @typedef {object} Session
 * @property {string} clientId
 * @property {string | null} user
 * @property {boolean} online
 * @property {Subscription[]} subscriptions
 * @property {number} backlog
 * @property {number} dropped
 * @property {boolean} [partial] only another node knows what it is owed and has dropped
 * @property {string | null} [address]
 * @property {string | null} [protocol]
 * @property {number | null} [keepalive]
 * @property {string | null} [connectedAt]
 * @property {string | null} [disconnectedAt]
 * @property {number | null} [received]
 * @property {number | null} [sent]
 * @typedef {{time: string, event: string, reason?: string, topic?: string, address: string | null, user?: string}} ClientEvent
 *
 * @typedef {{group: string, filter: string, members: number, pending: number, lag: number, orderBy?: string | number, maxDeliveries?: number}} Group
 * @typedef {{name: string, connected: boolean, pending: number, lag: number, sent: number, received: number, dead: number, error?: string}} Bridge
 * @typedef {{permission: string, action: string, topic: string}} Rule
 * @typedef {{name: string, acl: Rule[]}} Role
 * @typedef {Role & {hasPassword: boolean, roles: string[], admin: boolean, disabled: boolean, deleted?: true}} User
 *
 * @typedef {{key: string, exists: boolean, version: number, expiresAt?: string, owner?: string}} Entry
 * @typedef {{service: string, instance: string}} Instance
 * @typedef {{id: string, serial: string, server: string, service?: string, state: string, createdAt: string, accessedAt: string}} Room
 *
 * @typedef {{
 *   "bridge/delete": {deleted: boolean},
 *   "bridge/list": {bridges: Bridge[]},
 *   "bridge/seek": object,
 *   "broker/status": Status,
 *   "client/events": {events: ClientEvent[], partial?: boolean},
 *   "group/delete": {deleted: boolean},
 *   "group/list": {groups: Group[], more: boolean},
 *   "group/set": {created: boolean},
 *   "history/erase": {messages: number, retained: number, asOf?: string},
 *   "history/info": {earliest: number, earliestAt?: string, next: number, bytes: number, trees?: {prefix: string, bytes: number}[]},
 *   "history/read": {messages: Stored[], next: number, more: boolean, gap: boolean},
 *   "history/series": {series: {topic: string, points: Step[]}[], step: number, more: boolean, gap: boolean},
 *   "history/state": {messages: Stored[], more: boolean, gap: boolean},
 *   "kv/delete": Entry,
 *   "kv/merge": Entry,
 *   "kv/set": Entry,
 *   "publish": {offset?: number},
 *   "retained/delete": {deleted: number},
 *   "retained/list": {messages: Message[], more: boolean},
 *   "role/delete": {deleted: boolean},
 *   "role/list": {roles: Role[], more: boolean},
 *   "role/set": {role: Role},
 *   "session/delete": {deleted: boolean},
 *   "session/disconnect": {disconnected: boolean},
 *   "session/get": {session: Session},
 *   "session/list": {sessions: Session[], more: boolean},
 *   "session/seek": object,
 *   "user/delete": {deleted: boolean},
 *   "user/get": {user: User},
 *   "user/list": {users: User[], more: boolean},
 *   "user/set": {user: User, password?: string},
 * }} Reply
 */

export {};
