module example.com/settle

go 1.21
