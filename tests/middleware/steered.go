// The app that tests/service/middleware.rs steers, as its opening describes.
package main

import (
	"cmp"
	"encoding/json"
	"io"
	"log"
	"net/http"
	"os"
	"strconv"
	"strings"
	"time"

	"example/ratelimit"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func describe(r *http.Request) (call ratelimit.Call) {
	must(0, json.Unmarshal([]byte(r.Header.Get("Call")), &call))
	call.Key = r.Header.Get("X-Api-Key")
	copies := must(strconv.Atoi(cmp.Or(r.Header.Get("Copies"), "1")))
	call.Attributes = map[string]string{"copies": strings.Repeat(call.Key, copies)}
	return call
}

func handle(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path != "/silent" {
		ratelimit.ReportCost(r.Context(), "tokens", 7)
	}
	switch r.URL.Path {
	case "/throw":
		panic("thrown")
	case "/hang":
		select {}
	case "/stream":
		must(io.WriteString(w, "first"))
		w.(http.Flusher).Flush()
		select {}
	}
	must(w.Write(must(io.ReadAll(r.Body))))
}

func main() {
	limiter := must(ratelimit.New(os.Args[2]))
	limiter.Timeout = must(time.ParseDuration(os.Args[3] + "ms"))
	limiter.FailOpen = os.Args[4] == "allow"
	log.Fatal(http.ListenAndServe("127.0.0.1:"+os.Args[1], limiter.Limit(describe, handle)))
}
