// Package ratelimit is net/http middleware that asks rategate about each request, over gRPC.
package ratelimit

import (
	"context"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
	"uuid"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "example/rategatev1" // generate.sh writes this package.
)

const (
	// A client must not be able to make a call so large that it times out, and so is allowed.
	maxCallBytes  = 64 << 10
	settleTimeout = 5 * time.Second
)

// Call is what to ask about a request. Only Route and Key are needed.
type Call struct {
	Route, Key, Domain string
	Attributes         map[string]string
	Cost               *uint64
	Costs              map[string]uint64 // Estimates by unit. See ReportCost.
}

// Limiter has one connection to rategate. Set its fields before it serves.
type Limiter struct {
	Timeout  time.Duration
	FailOpen bool // While rategate is away: allow, or else answer 503.
	client   pb.RateLimiterClient
	warnedAt atomic.Int64
}

// New takes rategate's --grpc-addr, and does not wait for it. The options can add TLS.
func New(address string, options ...grpc.DialOption) (*Limiter, error) {
	// By default gRPC waits up to two minutes to reconnect, and keeps a dead connection for longer.
	retry := backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 2, Jitter: 0.2, MaxDelay: 250 * time.Millisecond}
	// With passthrough, each attempt looks the name up again.
	conn, err := grpc.NewClient("passthrough:///"+address, append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: retry, MinConnectTimeout: 2 * time.Second}),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 2 * time.Second}),
		grpc.WithNoProxy(),
	}, options...)...)
	if err != nil {
		return nil, err
	}
	conn.Connect()
	return &Limiter{Timeout: 100 * time.Millisecond, FailOpen: true, client: pb.NewRateLimiterClient(conn)}, nil
}

type trueCostsKey struct{}

// ReportCost states the request's true cost so far in one unit. The last one stated is settled.
func ReportCost(ctx context.Context, unit string, cost uint64) {
	if costs, held := ctx.Value(trueCostsKey{}).(*sync.Map); held {
		costs.Store(text(unit), cost)
	}
}

// Limit passes on to next the requests that rategate allows.
func (l *Limiter) Limit(describe func(*http.Request) Call, next http.HandlerFunc) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		call := message(describe(r))
		if proto.Size(call) > maxCallBytes {
			http.Error(w, "too large to check against the rate limit", http.StatusBadRequest)
			return
		}
		// The call outlives a client that goes away, because its answer may bring a hold to settle.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), l.Timeout)
		answer, err := l.client.ShouldRateLimit(ctx, call)
		cancel()
		for name, value := range answer.GetHeaders() {
			w.Header().Set(name, value)
		}
		if answer.GetHold() != "" {
			call.Hold = answer.Hold
		}

		switch code := status.Code(err); {
		case code == codes.InvalidArgument || code == codes.OutOfRange:
			http.Error(w, status.Convert(err).Message(), http.StatusBadRequest)
			return
		case err != nil:
			l.warn("check", err)
			if !l.FailOpen {
				http.Error(w, "the rate limiter is away", http.StatusServiceUnavailable)
				if call.Hold != "" { // A call that timed out may still have been charged.
					for unit := range call.Costs {
						call.Costs[unit] = 0
					}
					go l.settle(call, call.Costs)
				}
				return
			}
		case !answer.Allowed && answer.Reason == pb.Reason_REASON_EMPTY_KEY:
			http.Error(w, "rate limited", http.StatusForbidden)
			return
		case !answer.Allowed:
			http.Error(w, "rate limited", http.StatusTooManyRequests)
			return
		}

		if call.Hold != "" {
			var reported sync.Map
			// This context ends when the handler returns or panics, or the client goes away.
			ctx, end := context.WithCancel(context.WithValue(r.Context(), trueCostsKey{}, &reported))
			defer end()
			context.AfterFunc(ctx, func() {
				costs := map[string]uint64{}
				for unit, cost := range reported.Range {
					costs[unit.(string)] = cost.(uint64)
				}
				l.settle(call, costs)
			})
			r = r.WithContext(ctx)
		}
		next(w, r)
	})
}

func (l *Limiter) settle(call *pb.ShouldRateLimitRequest, costs map[string]uint64) {
	ctx, cancel := context.WithTimeout(context.Background(), settleTimeout)
	defer cancel()
	_, err := l.client.Settle(ctx, &pb.SettleRequest{
		Route: call.Route, Key: call.Key, Domain: call.Domain, Attributes: call.Attributes, Hold: call.Hold, Costs: costs,
	})
	if err != nil {
		l.warn("settle", err)
	}
}

func (l *Limiter) warn(what string, err error) {
	if now := time.Now().Unix(); l.warnedAt.Swap(now) != now {
		slog.Warn("rategate: "+what+" failed", "error", err)
	}
}

func message(c Call) *pb.ShouldRateLimitRequest {
	call := &pb.ShouldRateLimitRequest{
		Route: text(c.Route), Key: text(c.Key), Domain: text(c.Domain), Cost: c.Cost,
		Attributes: map[string]string{}, Costs: map[string]uint64{},
	}
	for name, value := range c.Attributes {
		call.Attributes[text(name)] = text(value)
	}
	for unit, cost := range c.Costs {
		call.Costs[text(unit)] = cost
	}
	if len(c.Costs) > 0 {
		call.Hold = uuid.New().String()
	}
	return call
}

// text puts U+FFFD for bytes that are not UTF-8. gRPC would fail the call, which would allow it.
func text(s string) string { return string([]rune(s)) }
