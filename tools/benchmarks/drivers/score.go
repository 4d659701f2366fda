// The work of score.c, from Go.
package main

import (
	"fmt"
	"os"
	"strings"
	"time"

	"pyfmrt"
)

const context, adCount = 30, 500

func must[T any](result T, err error) T {
	if err != nil {
		panic(err)
	}
	return result
}

func fastest(count int, call func(int)) float64 {
	best := time.Hour
	for pass := 0; pass < 8; pass++ {
		start := time.Now()
		for i := 0; i < count; i++ {
			call(i)
		}
		best = min(best, time.Since(start))
	}
	return best.Seconds() * 1e6 / float64(count)
}

func main() {
	model := must(pyfmrt.Open(os.Args[1]))
	var lines [][]string
	for _, line := range strings.Fields(string(must(os.ReadFile(os.Args[2])))) {
		lines = append(lines, strings.Split(line, ",")[1:])
	}
	var fields []pyfmrt.Field
	for _, name := range lines[0] {
		fields = append(fields, model.Field(name))
	}
	fill := func(row []pyfmrt.Value, number int) []pyfmrt.Value {
		for i, cell := range lines[number+1] {
			row[i] = fields[i].Text(cell)
		}
		return row
	}
	candidates := make([][]pyfmrt.Value, adCount)
	for i := range candidates {
		candidates[i] = fill(make([]pyfmrt.Value, len(fields)), i)[context:]
	}
	ads, row := must(model.Prepare(candidates)), make([]pyfmrt.Value, len(fields))
	fmt.Println(
		fastest(len(lines)-1, func(i int) { must(model.Score(fill(row, i))) }),
		fastest(adCount, func(i int) { must(ads.Score(fill(row, i)[:context])) }),
	)
}
