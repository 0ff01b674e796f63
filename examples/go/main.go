// An app behind the middleware: go run . [PORT [RATEGATE_HOST:PORT]]
package main

import (
	"fmt"
	"log"
	"net/http"
	"os"
	"time"

	"example/ratelimit"
)

func orders(r *http.Request) ratelimit.Call {
	return ratelimit.Call{Route: "orders", Key: r.Header.Get("X-Api-Key")}
}

func chat(r *http.Request) ratelimit.Call {
	return ratelimit.Call{Route: "chat", Key: r.Header.Get("X-Api-Key"), Costs: map[string]uint64{"tokens": 1000}}
}

func main() {
	args := []string{"3000", "127.0.0.1:8081"}
	copy(args, os.Args[1:])
	limiter, err := ratelimit.New(args[1])
	if err != nil {
		log.Fatal(err)
	}

	http.Handle("GET /orders", limiter.Limit(orders, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "ordered")
	}))

	http.Handle("GET /chat", limiter.Limit(chat, func(w http.ResponseWriter, r *http.Request) {
		for index, word := range []string{"one", "two", "three"} {
			time.Sleep(100 * time.Millisecond)
			ratelimit.ReportCost(r.Context(), "tokens", uint64(index+1))
			fmt.Fprintln(w, word)
			if http.NewResponseController(w).Flush() != nil {
				return
			}
		}
	}))

	log.Fatal(http.ListenAndServe("127.0.0.1:"+args[0], nil))
}
