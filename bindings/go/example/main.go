// Scores a row and an auction: go run ./example ../../models/ffm.fmrt
package main

import (
	"fmt"
	"log"
	"os"

	"pyfmrt"
)

func must[T any](result T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return result
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: example FILE_OR_FEED")
	}
	model := must(pyfmrt.Open(os.Args[1]))
	defer model.Close()
	site, bid, ad := model.Field("site"), model.Field("bid"), model.Field("ad")

	context := []pyfmrt.Value{site.Text("site-0"), bid.Number(0.32)}
	fmt.Println(must(model.Score(append(context, ad.Text("ad-3")))))

	ads := must(model.Prepare([][]pyfmrt.Value{{ad.Text("ad-3")}, {ad.Text("ad-6")}}))
	defer ads.Close()
	fmt.Println(must(ads.Score(context)))
}
